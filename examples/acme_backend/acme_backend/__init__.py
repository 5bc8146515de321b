"""The entry point's module. It is imported on every machine, so it must not import the kernels or their runtime."""

from infiniops.backend import Backend, Device


def _declines(device: Device) -> str | None:
    """A vendor accepts its own kind of device. This example also accepts the CPU, so that anyone can run it."""
    return None if device.kind in ("xpu", "cpu") else "runs only on an XPU or a CPU"


ACME = Backend(f"{__name__}.registry", _declines)
