"""Launchers of the kernels that make one pass over their rows."""
