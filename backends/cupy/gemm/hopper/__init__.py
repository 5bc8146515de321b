"""Launchers of the kernels that use Hopper's own features: wgmma, TMA and thread block clusters."""
