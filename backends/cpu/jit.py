"""How the Numba kernels are compiled and called."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]

BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
"""By item size. NumPy has neither bfloat16 nor fp8, and Numba no float16, so those travel as their bits."""

# Sums may be reordered, which lets them vectorize. NaN, infinity and division keep their exact meaning.
_OPTIONS: dict[str, Any] = {"cache": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_launch_lock = Lock()  # Numba's fallback thread pool aborts the process if two threads enter it.

serial = numba.njit(**_OPTIONS)


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel whose `prange` loops follow `torch.get_num_threads()`. It is called with tensors and sees arrays."""
    kernel = numba.njit(parallel=True, **_OPTIONS)(function)

    def launch(*args: Any) -> None:
        threads = torch.get_num_threads()
        with _launch_lock:
            if numba.get_num_threads() != (wanted := min(threads, numba.config.NUMBA_NUM_THREADS)):
                numba.set_num_threads(wanted)
            kernel(*[arg.numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args])
        if torch.get_num_threads() != threads:  # Starting Numba's pool resets the OpenMP runtime that PyTorch shares.
            torch.set_num_threads(threads)

    return launch


def dense(tensor: Tensor) -> Tensor:
    """Contiguous float32, so that each kernel is compiled for one signature."""
    return tensor.float().contiguous()


def float32_result(out: Tensor) -> Tensor:
    """Where a kernel writes. `out.copy_` of it rounds once, and costs nothing if it is `out` itself."""
    return out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
