"""`reference`, plain PyTorch for any device, and `cpu`, with Numba kernels where they beat PyTorch's."""

import os
import sys

import torch

from infiniops.backend import Backend

if sys.platform != "win32":
    # GNU OpenMP's threads do not survive a fork, and PyTorch would wait for them. A `DataLoader`'s workers do the same.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

REFERENCE = Backend(f"{__name__}.reference")
CPU = Backend(f"{__name__}.registry", lambda device: None if device.kind == "cpu" else "runs only on a CPU")
