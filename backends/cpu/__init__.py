"""`reference`, plain PyTorch for any device, and `cpu`, with Numba kernels where they beat PyTorch's."""

from infiniops.backend import Backend

REFERENCE = Backend(f"{__name__}.reference")
CPU = Backend(f"{__name__}.registry", lambda device: None if device.kind == "cpu" else "runs only on a CPU")
