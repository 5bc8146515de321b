"""The column gather for act-order weights, which permutes the tokens. A program gathers one block of one row."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Plan
from infiniops.utils.arithmetic import ceil_div

from .kernel import Kernel

_BLOCK = 1024


def gather_columns(plan: Plan, x: Tensor, order: Tensor) -> Tensor:
    """Plan `x[:, order]`, with zeros for an index out of range, and return the workspace that will hold it."""
    (m, k), columns = x.shape, len(order)
    out = plan.workspace(x.new_empty((m, columns)))
    if columns:
        _gather_columns.plan(plan, m * ceil_div(columns, _BLOCK), x, order, out, k, columns, x.stride(), BLOCK=_BLOCK)
    return out


@Kernel
@triton.jit
def _gather_columns(
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    columns: tl.tensor,
    x_stride: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(columns, BLOCK)
    row, offsets = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order + offsets, mask=offsets < columns, other=-1).to(tl.int64)
    values = tl.load(x + row * x_stride[0] + sources * x_stride[1], mask=(sources >= 0) & (sources < k), other=0.0)
    tl.store(out + row * columns + offsets, values, mask=offsets < columns)
