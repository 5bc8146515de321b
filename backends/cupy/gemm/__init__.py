"""Launchers of the GEMM kernels."""
