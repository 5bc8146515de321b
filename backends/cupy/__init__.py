"""CUDA C++ kernels, built at run time by NVRTC and loaded as CuPy RawKernels. They are the fast path for decoding."""

from infiniops.backend import Backend, needs_ampere

CUPY = Backend(f"{__name__}.registry", needs_ampere)
