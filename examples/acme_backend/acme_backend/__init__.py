"""What the entry point names. This is imported on every machine, so it must not import the kernels or their runtime."""

from infiniops.backend import Backend
from infiniops.device import Device


def _declines(device: Device) -> str | None:
    """A vendor names its own kind of device. The CPU is here so that anyone can run the example."""
    return None if device.kind in ("xpu", "cpu") else "runs only on an XPU or a CPU"


ACME = Backend(f"{__name__}.registry", _declines)
