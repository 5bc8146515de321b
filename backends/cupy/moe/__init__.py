"""The launchers of the mixture-of-experts kernels."""
