"""CUDA C++ kernels, built at run time by NVRTC and loaded as CuPy RawKernels. They are the fast path for decoding."""

from infiniops.backend import Backend, needs_ampere
from infiniops.device import Device


def _declines(device: Device) -> str | None:
    if reason := needs_ampere(device):
        return reason
    from .jit.toolchain import unsupported_reason  # That module imports CuPy, which only an NVIDIA GPU needs.

    return unsupported_reason(device)


CUPY = Backend(f"{__name__}.registry", _declines)
