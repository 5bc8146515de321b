"""The column gather for act-order weights, which permutes the tokens. A program gathers one block of one row."""

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Plan
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel

_BLOCK = 1024


def gather_columns(plan: Plan, x: Tensor, order: Tensor, expert_ids: Tensor | None = None) -> Tensor:
    """Plan `x[:, order]`, with zeros for an index out of range, and return the workspace that will hold it.

    With `expert_ids` [T, top_k], `order` is [E, K'], and the result has a row for each pair, in its expert's order. `x`
    then has a row for each pair or for each token.
    """
    rows, columns = len(x) if expert_ids is None else expert_ids.numel(), order.shape[-1]
    out = plan.workspace(x.new_empty((rows, columns)))
    routing = (0, 0, 0, 0) if expert_ids is None else (len(order), expert_ids.shape[1], *expert_ids.stride())
    if columns:
        operands = x, order, expert_ids, out, x.shape[1], columns, x.stride(), rows // len(x), *routing
        _gather_columns.plan(plan, rows * ceil_div(columns, _BLOCK), *operands, BLOCK=_BLOCK)
    return out


@Kernel
@triton.jit(
    do_not_specialize=["experts", "top_k", "token_stride", "place_stride"], do_not_specialize_on_alignment=["ids"]
)
def _gather_columns(
    x: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    columns: tl.tensor,
    x_stride: tl.tuple,
    pairs_per_row: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.tensor,
    place_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(columns, BLOCK)
    row, offsets = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    if ids is not None:
        expert = tl.load(ids + row // top_k * token_stride + row % top_k * place_stride).to(tl.int64)
        if (expert < 0) | (expert >= experts):
            return
        order += expert * columns
    sources = tl.load(order + offsets, mask=offsets < columns, other=-1).to(tl.int64)
    x += row // pairs_per_row * x_stride[0]
    values = tl.load(x + sources * x_stride[1], mask=(sources >= 0) & (sources < k), other=0.0)
    tl.store(out + row * columns + offsets, values, mask=offsets < columns)
