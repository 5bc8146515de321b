"""The launchers of Hopper's persistent GEMV, which serves up to 16 tokens."""
