"""Building kernels with NVRTC, launching them, and encoding TMA descriptors."""
