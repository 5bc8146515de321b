"""Split-KV (flash-decoding): each sequence's keys are split evenly, so that a small batch still fills a GPU.

The number of programs never depends on the lengths. The splits are worked out on the device, so a captured graph stays
right as the lengths change. A second kernel combines the splits.

In a prefill, and in a batch that load_balance.py divides, tokens differ in their numbers of splits, so the combine
works through a list of them. A tile with one split stores its own result, so the combine skips such an entry.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div

from ..kernel import Kernel, dependent_launch, wait_for_previous
from .softmax import LOG2_E, LOWEST

_COMBINE_TILES = {4: (8, 128), 16: (2, 128), 64: (1, 32), 128: (1, 16), 256: (1, 16)}
"""The heads and columns of a combine program, by the splits that it takes in a step. Large batches have few splits."""
STATE_WIDTH = tl.constexpr(4)
"""The floats that follow a split's `acc`: its `row_max` and `row_sum`, and padding for alignment."""
_ENTRY_WIDTH = tl.constexpr(3)


class Splits(NamedTuple):
    most: int
    """The most splits that a row has."""
    usual: int
    """About a row's splits at equal, long lengths. It sets the combine's tile, so results ignore the capacity."""
    partials: Tensor
    """The splits' states, float32 [states, Dv + 4]. Those of a row are adjacent."""
    tokens: int
    """The most tokens that there are to combine."""
    split_tokens: Tensor | None = None
    """Their list, as `store_split_tokens` writes it. Without it, every token has `most` splits."""


def round_splits(wanted: int) -> int:
    """Past 64, a few more splits would save less than the combine's larger tile costs."""
    return max(wanted, 1) if wanted <= 64 else max(each for each in _COMBINE_TILES if each <= wanted)


def even_splits(plan: Plan, out: Tensor, wanted: int, most: int) -> Splits:
    """Declare a workspace for `wanted` splits of every row, so that it does not grow with the context."""
    usual, tokens = round_splits(wanted), out.shape[:-2].numel()
    return Splits(
        min(usual, most), usual, _states(plan, out, tokens * out.shape[-2] * usual if usual > 1 else 0), tokens
    )


def balanced_splits(plan: Plan, out: Tensor, usual: int, states: int, tokens: int) -> Splits:
    """Declare a workspace of `states` and a list of `tokens`. A row's splits are capped, to keep the combine short."""
    usual = min(max(usual, min(_COMBINE_TILES)), max(_COMBINE_TILES))
    listed = plan.workspace(out.new_empty((tokens, _ENTRY_WIDTH.value), dtype=torch.int32))
    return Splits(16 * usual, usual, _states(plan, out, states), tokens, listed)


def _states(plan: Plan, out: Tensor, count: int) -> Tensor:
    return plan.workspace(out.new_empty((count, out.shape[-1] + STATE_WIDTH.value), dtype=torch.float32))


def combine_splits(
    plan: Plan, device: Device, splits: Splits, out: Tensor, lse: Tensor | None, v_factor: float
) -> None:
    """Add the combine kernel to the plan, if there is more than one split."""
    heads, width = out.shape[-2:]
    if not splits.tokens or splits.most == 1:
        return
    step = min(each for each in _COMBINE_TILES if each >= splits.usual)
    tile_rows, columns = _COMBINE_TILES[step]
    _combine_splits.plan(
        plan,
        (splits.tokens * ceil_div(heads, tile_rows), ceil_div(width, columns)),
        *(splits.partials, splits.split_tokens, out, lse, heads, splits.most, width, v_factor),
        ROWS=tile_rows,
        SPLITS=step,
        COLUMNS=columns,
        **dependent_launch(device),
    )


@triton.jit
def store_split_tokens(split_tokens: tl.tensor, places: tl.tensor, entry: tl.tuple, mask: tl.tensor) -> None:
    """An `entry` is a token, its number of splits, and the index of its first state divided by the number of heads."""
    for field in tl.static_range(_ENTRY_WIDTH):
        tl.store(split_tokens + places * _ENTRY_WIDTH + field, entry[field], mask=mask)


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
@triton.jit(do_not_specialize=["heads", "num_splits"], do_not_specialize_on_alignment=["out", "lse"])
def _combine_splits(
    partials: tl.tensor,
    split_tokens: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    num_splits: tl.tensor,
    value_dim: tl.tensor,
    v_factor: tl.tensor,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles, column = tl.cdiv(heads, ROWS), tl.program_id(1) * COLUMNS
    token = (tl.program_id(0) // tiles).to(tl.int64)
    head = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    count, first = num_splits, token * num_splits
    wait_for_previous(PDL)
    if split_tokens is not None:
        entry = split_tokens + token * _ENTRY_WIDTH
        token, count, first = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64)
        if count == 1:
            return
    states = partials + (first * heads + head * count) * (value_dim + STATE_WIDTH)
    state = (
        tl.zeros((ROWS, COLUMNS), tl.float32),
        tl.full((ROWS, 1), LOWEST, tl.float32),
        tl.zeros((ROWS, 1), tl.float32),
    )
    counts = tl.where(head < heads, count, 0)
    for step in range(0, SPLITS if split_tokens is None else count, SPLITS):
        state = _add_splits(state, states, step + tl.arange(0, SPLITS), counts, column, value_dim)
    store_result(out, lse, token * heads + head, state, head < heads, column, value_dim, v_factor)


@triton.jit
def _add_splits(
    state: tl.tuple, states: tl.tensor, splits: tl.tensor, count: tl.tensor, column: tl.tensor, value_dim: tl.tensor
) -> tl.tuple:
    """Add those of the `splits` that are below a row's `count`. `states` points to each row's first."""
    acc, row_max, row_sum = state
    states = states[:, :, None] + splits[None, :, None] * (value_dim + STATE_WIDTH)
    used, d = splits[None, :, None] < count[:, :, None], column + tl.arange(0, acc.shape[1])[None, None, :]
    split_acc = tl.load(states + d, mask=used & (d < value_dim), other=0.0)
    split_max = tl.load(states + value_dim, mask=used, other=LOWEST)
    split_sum = tl.load(states + value_dim + 1, mask=used, other=0.0)
    new_max = tl.maximum(row_max, tl.max(split_max, 1))
    weights, decay = tl.exp2(split_max - new_max[:, :, None]), tl.exp2(row_max - new_max)
    return acc * decay + tl.sum(weights * split_acc, 1), new_max, row_sum * decay + tl.sum(weights * split_sum, 1)
