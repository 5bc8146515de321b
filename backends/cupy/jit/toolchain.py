"""Whether the installed NVRTC and CuPy can serve a GPU under this machine's driver."""

import cupy
from cuda.bindings import nvrtc

from infiniops.device import Device

from .compiler import checked, version

_OLDEST_NVRTC = (12, 6)


def unsupported_reason(device: Device) -> str | None:
    """Return why the toolchain cannot serve this GPU, or None if it can.

    A driver runs only what was built for its own major version of CUDA, or for an earlier one.
    """
    compiler, driver = version(), cupy.cuda.runtime.driverGetVersion() // 1000
    for name, needed in (("NVRTC", compiler[0]), ("CuPy", cupy.cuda.driver.get_build_version() // 1000)):
        if 0 < driver < needed:  # Without a driver there is no GPU, and kernels are only built.
            remedy = "`pip uninstall cupy-cuda13x nvidia-cuda-nvrtc` and install InfiniOps with its cuda12 extra"
            return f"has {name} for CUDA {needed}, but the driver is for CUDA {driver}: update the driver, or {remedy}"
    if compiler < _OLDEST_NVRTC:
        return "needs NVRTC {}.{} or later, not {}.{}".format(*_OLDEST_NVRTC, *compiler)
    if device.architecture not in checked(nvrtc.nvrtcGetSupportedArchs())[0]:
        return "has NVRTC {}.{}, which cannot build for sm_{}".format(*compiler, device.architecture)
    return None
