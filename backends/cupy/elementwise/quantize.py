"""The launcher of quantize.cu: quantization to int8 or fp8. A group is the columns that share a scale."""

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
    x, symmetric, groups = operands.x, zero_point is None, scale.numel()
    m, k = x.shape
    aligned, width = copy_bytes(x) == 16, operands.block or k
    # Short groups share a block, so that no tensor that fits a GPU exceeds the limit on the size of a grid.
    group_threads = 8 if width <= 128 else 256
    vec_size, given_scale = 16 // x.element_size() if aligned else 1, operands.scale is not None
    vecs_per_thread = min(next_power_of_two(ceil_div(width, group_threads * vec_size)), 8)
    kernel = _kernel(call.device, x.dtype, q.dtype, aligned, group_threads, vecs_per_thread, symmetric, given_scale)
    kernel.plan(
        plan,
        ceil_div(groups * group_threads, kernel.threads),
        *(*view(x), *view(operands.scale), q, scale, zero_point),
        *(k, width, groups // m, groups),
        floats=(LARGEST_CODE[q.dtype] if symmetric else 255.0, SMALLEST_SCALE),
    )


@cache
def _kernel(
    device: Device,
    dtype: torch.dtype,
    code: torch.dtype,
    aligned: bool,
    group_threads: int,
    vecs_per_thread: int,
    symmetric: bool,
    given_scale: bool,
) -> Kernel:
    threads = max(group_threads, 128)
    sizes = {
        "INPUT_ALIGNED": int(aligned),
        "GROUP_THREADS": group_threads,
        "VECS_PER_THREAD": vecs_per_thread,
        "THREADS": threads,
    }
    options = {"ZERO_POINTS": int(not symmetric), "GIVEN_SCALE": int(given_scale)}
    return Kernel("elementwise/quantize", device, threads, In=dtype, Code=code, **options, **sizes)
