"""Split-KV (flash-decoding): each sequence's keys are split evenly, so that a small batch still fills a GPU.

The number of splits never depends on the lengths. Each program finds its own split on the device, so a captured graph
stays right as the lengths change. A second kernel combines the splits.

A row is one head of one query token. Its softmax state over some keys is `(acc, row_max, row_sum)`: `row_max` is the
highest logit, and `acc` and `row_sum` are the sums of the values and of 1, each weighted by `exp(logit - row_max)`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..kernel import Kernel

ROWS = tl.constexpr(16)
"""How many of the rows that share a KV head one program takes."""

_MOST_SPLITS = tl.constexpr(64)
_PROGRAMS_PER_SM = 4


class SplitSchedule(NamedTuple):
    programs: int
    num_splits: int
    partials: Tensor
    """The workspace, float32 [rows, num_splits, D + 2]. With one split it is empty, as no combine is needed."""


def plan_splits(plan: Plan, call: Call[Attention], operands: AttentionDecode) -> SplitSchedule:
    """Choose as many splits as the GPU can run at once, and declare the workspace for their partial results."""
    (heads, kv_heads, head_dim), batch = call.problem, len(operands.query)
    blocks = batch * kv_heads * ceil_div(operands.tokens * heads // kv_heads, ROWS.value)
    num_splits = min(max(_PROGRAMS_PER_SM * call.device.sm_count // blocks, 1), _MOST_SPLITS.value)
    rows = batch * operands.tokens * heads if num_splits > 1 else 0
    partials = plan.workspace(operands.query.new_empty((rows, num_splits, head_dim + 2), dtype=torch.float32))
    return SplitSchedule(blocks * num_splits, num_splits, partials)


def combine_splits(plan: Plan, schedule: SplitSchedule, out: Tensor, lse: Tensor | None, v_factor: float) -> None:
    """Add the combine kernel to the plan, if there is more than one split."""
    rows, head_dim = len(schedule.partials), out.shape[-1]
    if rows:
        padded_dim = next_power_of_two(head_dim)
        _combine_splits.plan(
            plan, rows, schedule.partials, out, lse, schedule.num_splits, head_dim, v_factor, PADDED_DIM=padded_dim
        )


@triton.jit
def store_partial(partials: tl.tensor, state: tl.tuple, row_mask: tl.tensor, head_dim: tl.tensor) -> None:
    """Store one split's softmax state. `partials` holds a pointer for each row."""
    acc, row_max, row_sum = state
    d = tl.arange(0, acc.shape[1])[None, :]
    tl.store(partials + d, acc, mask=row_mask & (d < head_dim))
    tl.store(partials + head_dim, row_max, mask=row_mask)
    tl.store(partials + head_dim + 1, row_sum, mask=row_mask)


@triton.jit
def store_result(
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    state: tl.tuple,
    row_mask: tl.tensor,
    head_dim: tl.tensor,
    v_factor: tl.tensor,
) -> None:
    acc, row_max, row_sum = state
    d = tl.arange(0, acc.shape[1])[None, :]
    result = acc / tl.where(row_sum == 0, 1.0, row_sum) * v_factor
    tl.store(out + rows * head_dim + d, result.to(out.dtype.element_ty), mask=row_mask & (d < head_dim))
    if lse is not None:
        tl.store(lse + rows, row_max + tl.log(row_sum), mask=row_mask)


@Kernel
@triton.jit(do_not_specialize=["num_splits"], do_not_specialize_on_alignment=["out", "lse"])
def _combine_splits(
    partials: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_splits: tl.tensor,
    head_dim: tl.tensor,
    v_factor: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    split, d = tl.arange(0, _MOST_SPLITS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    partials += (row * num_splits + split) * (head_dim + 2)
    acc = tl.load(partials + d, mask=(split < num_splits) & (d < head_dim), other=0.0)
    split_max = tl.load(partials + head_dim, mask=split < num_splits, other=float("-inf"))
    split_sum = tl.load(partials + head_dim + 1, mask=split < num_splits, other=0.0)
    row_max = tl.max(split_max, 0, keep_dims=True)
    weights = tl.exp(split_max - row_max)
    state = (tl.sum(weights * acc, 0, keep_dims=True), row_max, tl.sum(weights * split_sum, 0, keep_dims=True))
    store_result(out, lse, tl.full((1, 1), row, tl.int64), state, tl.full((1, 1), 1, tl.int1), head_dim, v_factor)
