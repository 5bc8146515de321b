"""Split-KV (flash-decoding): each sequence's keys are split evenly, so that a small batch still fills a GPU.

The number of splits never depends on the lengths. Each program finds its own split on the device, so a captured graph
stays right as the lengths change. A second kernel combines the splits.

A prefill's states are large, so each of its tiles uses only as many of the splits as its keys are worth, and stores
that count. A tile that uses one stores its own result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel, dependent_launch, wait_for_previous
from .softmax import LOG2_E, LOWEST

_COMBINE_TILES = {4: (8, 128), 16: (2, 128), 64: (1, 32), 128: (1, 16), 256: (1, 16)}
"""The rows and columns of a combine program, by the most splits that it takes. Few splits come with many rows."""
STATE_WIDTH = tl.constexpr(4)
"""The floats that follow a split's `acc`: its `row_max` and `row_sum`, a prefill's count, and padding for alignment."""


def plan_splits(plan: Plan, out: Tensor, wanted: int, most: int) -> Tensor:
    """Declare the workspace of the splits' states, float32 [rows, num_splits, Dv + 4]. With one split it is empty."""
    # Past 64, a few more splits would not pay for the combine's next tile.
    num_splits = max(wanted, 1) if wanted <= 64 else max(each for each in _COMBINE_TILES if each <= wanted)
    width = out.shape[-1]
    rows = out.numel() // width if num_splits > 1 else 0
    return plan.workspace(out.new_empty((rows, num_splits, width + STATE_WIDTH.value), dtype=torch.float32))[:, :most]


def combine_splits(
    plan: Plan, device: Device, partials: Tensor, out: Tensor, lse: Tensor | None, v_factor: float, *, counted: bool
) -> None:
    """Add the combine kernel to the plan, if there is more than one split. A prefill's splits are `counted`."""
    (rows, num_splits, _), width = partials.shape, out.shape[-1]
    if not rows or num_splits == 1:
        return
    # The tile follows the splits that were wanted, so the capacity changes no bits.
    splits = min(each for each in _COMBINE_TILES if each >= partials.stride(0) // partials.stride(1))
    tile_rows, columns = _COMBINE_TILES[splits]
    _combine_splits.plan(
        plan,
        (ceil_div(rows, tile_rows), ceil_div(width, columns)),
        *(partials, out, lse, rows, num_splits, width, v_factor),
        ROWS=tile_rows,
        SPLITS=splits,
        COLUMNS=columns,
        COUNTED=counted,
        **dependent_launch(device),
    )


@triton.jit
def store_count(partials: tl.tensor, splits: tl.tensor, row_mask: tl.tensor, value_dim: tl.tensor) -> None:
    tl.store(partials + value_dim + 2, splits.to(tl.float32), mask=row_mask)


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
@triton.jit(do_not_specialize=["num_rows", "num_splits"], do_not_specialize_on_alignment=["out", "lse"])
def _combine_splits(
    partials: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_rows: tl.tensor,
    num_splits: tl.tensor,
    value_dim: tl.tensor,
    v_factor: tl.tensor,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    COUNTED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS
    split, d = tl.arange(0, SPLITS)[None, :, None], column + tl.arange(0, COLUMNS)[None, None, :]
    partials += rows * num_splits * (value_dim + STATE_WIDTH)
    row_mask, used = rows < num_rows, split < num_splits
    wait_for_previous(PDL)
    if COUNTED:
        count = tl.load(partials + value_dim + 2, mask=row_mask, other=0.0)
        row_mask = count > 1
        used &= row_mask[:, :, None] & (split < count[:, :, None])
    states = partials[:, :, None] + split * (value_dim + STATE_WIDTH)
    acc = tl.load(states + d, mask=used & (d < value_dim), other=0.0)
    split_max = tl.load(states + value_dim, mask=used, other=LOWEST)
    split_sum = tl.load(states + value_dim + 1, mask=used, other=0.0)
    row_max = tl.max(split_max, 1)
    weights = tl.exp2(split_max - row_max[:, :, None])
    state = (tl.sum(weights * acc, 1), row_max, tl.sum(weights * split_sum, 1))
    store_result(out, lse, rows, state, row_mask, column, value_dim, v_factor)
