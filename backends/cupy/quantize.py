"""Launches quantize.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.device import Device
from infiniops.ops.quantize import LARGEST_CODE, SMALLEST_SCALE, Quantize

from .kernel import Kernel, copy_bytes, view


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> None:
    x, symmetric = operands.x, zero_point is None
    m, k = x.shape
    run = 16 // x.element_size() if copy_bytes(x) == 16 else 1
    # A few rows are bound by latency, which more threads shorten; many rows by memory.
    threads = 32 if operands.block else 512 if call.rows <= 256 else 128
    _kernel(call.device, x.dtype, q.dtype, run, threads, symmetric).launch(
        scale.numel(),
        *(*view(x), *view(operands.scale), q.data_ptr(), scale.data_ptr(), view(zero_point)[0]),
        *(k, operands.block or k, scale.numel() // m),
        floats=(LARGEST_CODE[q.dtype] if symmetric else 255.0, SMALLEST_SCALE),
    )


@cache
def _kernel(device: Device, dtype: torch.dtype, code: torch.dtype, run: int, threads: int, symmetric: bool) -> Kernel:
    return Kernel(
        "quantize", device, threads, In=dtype, Code=code, RUN=run, THREADS=threads, ZERO_POINTS=int(not symmetric)
    )
