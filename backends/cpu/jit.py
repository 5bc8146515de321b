"""How the Numba kernels are compiled and called."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .cache import keep_on_disk

Floats = NDArray[np.float32]

BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
"""An integer dtype for each item size. NumPy lacks bfloat16 and fp8, and Numba float16, so those are passed as bits."""

# Sums may be reordered, which lets them vectorize. NaN, infinity and division keep their exact meaning.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_launch_lock = Lock()  # Numba's fallback thread pool aborts the process if two threads enter it.
_threads_are_lost = False


def _after_fork_in_child() -> None:
    """Fall back to serial kernels, because Numba terminates a child that enters its parent's OpenMP pool."""
    global _threads_are_lost
    _launch_lock.release()
    with suppress(ValueError):  # No pool has started.
        _threads_are_lost = numba.threading_layer() == "omp"


if sys.platform != "win32":  # The lock is taken so that no child inherits half of another thread's compilation.
    os.register_at_fork(
        before=_launch_lock.acquire, after_in_parent=_launch_lock.release, after_in_child=_after_fork_in_child
    )


def serial(function: Callable[..., Any]) -> Any:
    return keep_on_disk(numba.njit(**_OPTIONS)(function), "serial")


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a kernel whose `prange` loops follow `torch.get_num_threads()`. Tensors are passed to it as arrays."""
    on_one_thread = serial(function)
    on_threads = keep_on_disk(numba.njit(parallel=True, **_OPTIONS)(function), "threaded")

    def launch(*args: Any) -> None:
        threads = torch.get_num_threads()
        with _launch_lock:
            if numba.get_num_threads() != (wanted := min(threads, numba.config.NUMBA_NUM_THREADS)):
                numba.set_num_threads(wanted)
            kernel = on_one_thread if _threads_are_lost else on_threads
            kernel(*[arg.numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args])
        if torch.get_num_threads() != threads:  # Starting Numba's pool resets the OpenMP runtime that PyTorch shares.
            torch.set_num_threads(threads)

    return launch


def dense(tensor: Tensor) -> Tensor:
    """Convert to contiguous float32, so that each kernel is compiled for one signature."""
    return tensor.float().contiguous()


def float32_result(out: Tensor) -> Tensor:
    """Return the float32 buffer that a kernel writes. Copying it to `out` rounds once, or is free if it is `out`."""
    return out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
