"""Launches quantize.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Plan
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE
from infiniops.ops.quantize import Quantize
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..jit.arguments import copy_bytes, view
from ..jit.kernel import Kernel


def quantize(
    plan: Plan, call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> None:
    x, symmetric, spans = operands.x, zero_point is None, scale.numel()
    m, k = x.shape
    aligned, width = copy_bytes(x) == 16, operands.block or k
    team = 8 if width <= 128 else 256  # Short rows share a block, so no tensor that fits a GPU outgrows the grid.
    held = min(next_power_of_two(ceil_div(width, team * (16 // x.element_size() if aligned else 1))), 8)
    kernel = _kernel(call.device, x.dtype, q.dtype, aligned, team, held, symmetric, operands.scale is not None)
    kernel.plan(
        plan,
        ceil_div(spans * team, kernel.threads),
        *(*view(x), *view(operands.scale), q, scale, zero_point),
        *(k, width, spans // m, spans),
        floats=(LARGEST_CODE[q.dtype] if symmetric else 255.0, SMALLEST_SCALE),
    )


@cache
def _kernel(
    device: Device,
    dtype: torch.dtype,
    code: torch.dtype,
    aligned: bool,
    team: int,
    held: int,
    symmetric: bool,
    given_scale: bool,
) -> Kernel:
    threads = max(team, 128)
    sizes = {"INPUT_ALIGNED": int(aligned), "GROUP_THREADS": team, "VECS_PER_THREAD": held, "THREADS": threads}
    options = {"ZERO_POINTS": int(not symmetric), "GIVEN_SCALE": int(given_scale)}
    return Kernel("elementwise/quantize", device, threads, In=dtype, Code=code, **options, **sizes)
