"""Split-KV (flash-decoding): each sequence's keys are split evenly, so that a small batch still fills a GPU.

The number of splits never depends on the lengths. Each program finds its own split on the device, so a captured graph
stays right as the lengths change. A second kernel combines the splits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel, dependent_launch, wait_for_previous
from .softmax import LOG2_E

_MOST_SPLITS = tl.constexpr(64)
_COLUMNS = tl.constexpr(32)
"""The columns of a row that a program combines."""
STATE_WIDTH = tl.constexpr(4)
"""The floats that follow a split's `acc`: its `row_max` and `row_sum`, and padding that keeps the next one aligned."""


def plan_splits(plan: Plan, out: Tensor, wanted: int, most: int) -> Tensor:
    """Declare the workspace of the splits' states, float32 [rows, num_splits, Dv + 4]. With one split it is empty."""
    num_splits, width = min(max(wanted, 1), _MOST_SPLITS.value), out.shape[-1]
    rows = out.numel() // width if num_splits > 1 else 0
    return plan.workspace(out.new_empty((rows, num_splits, width + STATE_WIDTH.value), dtype=torch.float32))[:, :most]


def combine_splits(
    plan: Plan, device: Device, partials: Tensor, out: Tensor, lse: Tensor | None, v_factor: float
) -> None:
    """Add the combine kernel to the plan, if there is more than one split."""
    (rows, num_splits, _), parts = partials.shape, ceil_div(out.shape[-1], _COLUMNS.value)
    if rows:
        arguments = partials, out, lse, num_splits, out.shape[-1], v_factor
        _combine_splits.plan(plan, (rows, parts), *arguments, **dependent_launch(device))


@triton.jit
def store_partial(
    partials: tl.tensor, state: tl.tuple, row_mask: tl.tensor, column: tl.tensor, value_dim: tl.tensor
) -> None:
    """Store one split's softmax state, whose `acc` begins at `column`. `partials` holds a pointer for each row."""
    acc, row_max, row_sum = state
    d = column + tl.arange(0, acc.shape[1])[None, :]
    tl.store(partials + d, acc, mask=row_mask & (d < value_dim))
    tl.store(partials + value_dim, row_max, mask=row_mask)
    tl.store(partials + value_dim + 1, row_sum, mask=row_mask)


@triton.jit
def store_result(
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    state: tl.tuple,
    row_mask: tl.tensor,
    column: tl.tensor,
    value_dim: tl.tensor,
    v_factor: tl.tensor,
) -> None:
    acc, row_max, row_sum = state
    d = column + tl.arange(0, acc.shape[1])[None, :]
    result = acc * (1 / tl.where(row_sum == 0, 1.0, row_sum)) * v_factor
    tl.store(out + rows * value_dim + d, result.to(out.dtype.element_ty), mask=row_mask & (d < value_dim))
    if lse is not None:
        tl.store(lse + rows, (row_max + tl.log2(row_sum)) / LOG2_E, mask=row_mask)


@Kernel
@triton.jit(do_not_specialize=["num_splits"], do_not_specialize_on_alignment=["out", "lse"])
def _combine_splits(
    partials: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_splits: tl.tensor,
    value_dim: tl.tensor,
    v_factor: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS
    split, d = tl.arange(0, _MOST_SPLITS)[:, None], column + tl.arange(0, _COLUMNS)[None, :]
    partials += (row * num_splits + split) * (value_dim + STATE_WIDTH)
    wait_for_previous(PDL)
    acc = tl.load(partials + d, mask=(split < num_splits) & (d < value_dim), other=0.0)
    split_max = tl.load(partials + value_dim, mask=split < num_splits, other=float("-inf"))
    split_sum = tl.load(partials + value_dim + 1, mask=split < num_splits, other=0.0)
    row_max = tl.max(split_max, 0, keep_dims=True)
    weights = tl.exp2(split_max - row_max)
    state = (tl.sum(weights * acc, 0, keep_dims=True), row_max, tl.sum(weights * split_sum, 0, keep_dims=True))
    rows, row_mask = tl.full((1, 1), row, tl.int64), tl.full((1, 1), 1, tl.int1)
    store_result(out, lse, rows, state, row_mask, column, value_dim, v_factor)
