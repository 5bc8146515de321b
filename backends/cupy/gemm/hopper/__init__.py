"""Launchers of the kernels that use sm_90's own instructions: wgmma and the copy engine."""
