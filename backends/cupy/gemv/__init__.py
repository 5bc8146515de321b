"""The launchers of Hopper's persistent GEMV, which serves one to four tokens."""
