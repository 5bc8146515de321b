"""Launchers of the attention kernels."""
