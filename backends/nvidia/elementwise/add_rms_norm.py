"""The fused residual add and RMSNorm, with a program for each token.

The first block of columns, which is the whole row of most models, stays in registers. Any others are read twice.
"""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.utils.arithmetic import next_power_of_two

from ..kernel import Kernel, dependent_launch, wait_for_previous


def add_rms_norm(plan: Plan, call: Call, operands: AddRMSNorm, normed: Tensor, total: Tensor | None = None) -> None:
    tensors, (m, k) = (operands.residual, operands.addend, operands.weight), normed.shape
    block = min(max(next_power_of_two(k), 1024), 8192)
    _add_rms_norm.plan(
        plan,
        m,
        *(*tensors, normed, total, *(None if each is None else each.stride() for each in tensors), k, operands.eps),
        BLOCK=block,
        num_warps=min(block // 256, 16),
        **dependent_launch(call.device),
    )


@Kernel
@triton.jit
def _add_rms_norm(
    residual: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    residual_stride: tl.tuple,
    addend_stride: tl.tuple,
    weight_stride: tl.tuple,
    k: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous(PDL)
    row, first = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    first_weights = tl.load(weight + first * weight_stride[0], mask=first < k).to(tl.float32)
    first_total = _add(residual, addend, total, residual_stride, addend_stride, row, first, k)
    squares = first_total * first_total
    for start in range(BLOCK, k, BLOCK):
        x = _add(residual, addend, total, residual_stride, addend_stride, row, start + first, k)
        squares += x * x
    inv_rms = tl.rsqrt(tl.sum(squares) / k + eps)
    normed += row * k
    tl.store(normed + first, (first_total * inv_rms * first_weights).to(normed.dtype.element_ty), mask=first < k)
    for start in range(BLOCK, k, BLOCK):
        columns = start + first
        x = _add(residual, addend, None, residual_stride, addend_stride, row, columns, k)
        weights = tl.load(weight + columns * weight_stride[0], mask=columns < k).to(tl.float32)
        tl.store(normed + columns, (x * inv_rms * weights).to(normed.dtype.element_ty), mask=columns < k)


@triton.jit
def _add(
    residual: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    residual_stride: tl.tuple,
    addend_stride: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Return the sum, rounded to its dtype, as float32. Store it too, unless `total` is None."""
    x = tl.load(residual + row * residual_stride[0] + columns * residual_stride[1], mask=columns < k, other=0.0)
    if addend is not None:
        y = tl.load(addend + row * addend_stride[0] + columns * addend_stride[1], mask=columns < k, other=0.0)
        x = (x.to(tl.float32) + y.to(tl.float32)).to(x.dtype)
    if total is not None:
        tl.store(total + row * k + columns, x, mask=columns < k)
    return x.to(tl.float32)
