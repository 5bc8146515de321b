"""Planning a ragged batch on the device, so that one captured graph serves any lengths.

A *work item* is one split of one tile. All tiles of a sequence get the same number of splits, in proportion to the keys
that its middle token sees. Sequences with longer splits are listed first, so that a long split does not start last.

One program lists the items of each sequence, from -1 to B, where those two are the padding. It finds their place by
measuring all sequences, in integers, so that the programs agree.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_prefill import AttentionPrefill

from ..kernel import Kernel, dependent_launch, wait_for_previous
from .ragged import starts_fall, tokens_of
from .split_kv import Splits, store_split_tokens

ITEM_WIDTH = tl.constexpr(7)
_BLOCK = tl.constexpr(256)


class Schedule(NamedTuple):
    items: Tensor
    """The work items, int32 [items, 7], as `load_item` returns them. Spare ones come last, with negative tiles."""
    tile_rows: int
    shares: int
    """The keys of all tiles make this many equal shares, and each split takes about one."""
    shortest_split: int
    """The fewest keys that a split gets."""


def most_split_items(shares: int) -> int:
    """The most items that the split tiles can have. `_count_splits` gives them at most two for every 1.6 shares."""
    return shares * 5 // 4 if shares > 1 else 0


def list_items(
    plan: Plan, call: Call[Attention], operands: AttentionPrefill, schedule: Schedule, splits: Splits
) -> None:
    """Add the kernel that fills `schedule.items` and `splits.split_tokens` to the plan."""
    starts, lengths, capacity = operands.query_starts, operands.seq_lens, operands.capacity
    reach = min(operands.window or capacity, capacity, 2**30)  # The kernel counts keys in 32 bits.
    _schedule.plan(
        plan,
        len(lengths) + 2,
        *(schedule.items, splits.split_tokens, starts, lengths, starts.stride(0), lengths.stride(0)),
        *(len(lengths), len(operands.query), call.problem.heads // call.problem.kv_heads, schedule.tile_rows),
        *(reach, schedule.shares, schedule.shortest_split, splits.most),
        *(len(schedule.items), splits.tokens),
        **dependent_launch(call.device),
    )


@triton.jit
def load_item(items: tl.tensor, item: tl.tensor) -> tl.tuple:
    """Return an item's sequence, tile, split and splits, then the sequence's first token, tokens and first state."""
    fields = items + item.to(tl.int64) * ITEM_WIDTH
    return [tl.load(fields + field) for field in (0, 1, 2, 3, 4, 5, 6)]


@Kernel
@triton.jit(
    do_not_specialize=[
        *("start_stride", "length_stride", "batch", "tokens", "gqa_ratio", "tile_rows"),
        *("reach", "shares", "shortest_split", "most_splits", "most_items", "most_listed"),
    ],
    do_not_specialize_on_alignment=["starts", "lengths"],
)
def _schedule(
    items: tl.tensor,
    split_tokens: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    start_stride: tl.tensor,
    length_stride: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    gqa_ratio: tl.tensor,
    tile_rows: tl.tensor,
    reach: tl.tensor,
    shares: tl.tensor,
    shortest_split: tl.tensor,
    most_splits: tl.tensor,
    most_items: tl.tensor,
    most_listed: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    own, block, zeros = tl.program_id(0) - 1, tl.arange(0, _BLOCK), tl.zeros((_BLOCK,), tl.int64)
    ragged, sizes = (starts, start_stride, batch, tokens), (lengths, length_stride, reach, gqa_ratio, tile_rows)
    wait_for_previous(PDL)
    falls = starts_fall(ragged, _BLOCK)
    own_token, own_count, own_tiles, own_keys = _measure(own, ragged, falls, sizes)
    work = zeros
    for first in range(-1, batch, _BLOCK):
        _, _, tiles, keys = _measure(first + block, ragged, falls, sizes)
        work += tiles.to(tl.int64) * keys
    limits = (tl.maximum(tl.cdiv(tl.sum(work), shares), 1), shortest_split, most_splits)
    own_splits = _count_splits(own_keys, limits)

    items_before, listed_before, states_before = zeros, zeros, zeros
    for first in range(-1, batch, _BLOCK):
        _, count, tiles, keys = _measure(first + block, ragged, falls, sizes)
        splits = _count_splits(keys, limits)
        longer_by = keys // splits - own_keys // own_splits
        splits = tl.where((longer_by > 0) | ((longer_by == 0) & (first + block < own)), splits, 0).to(tl.int64)
        items_before += tiles * splits
        listed_before += tl.where(splits > 1, count, 0)
        states_before += tl.where(splits > 1, count * splits, 0)
    first_item, first_listed, first_state = tl.sum(items_before), tl.sum(listed_before), tl.sum(states_before)

    # Sequence B comes last, and also fills what is left of both lists.
    end = tl.where(own == batch, most_items, first_item + own_tiles * own_splits)
    for first in range(first_item, end, _BLOCK):
        index, fields = (first + block - first_item).to(tl.int32), items + (first + block.to(tl.int64)) * ITEM_WIDTH
        tile = own_tiles - 1 - index // own_splits  # A prompt's last tile has the most keys.
        item = (own, tile, index % own_splits, own_splits, own_token, own_count, first_state)
        for field in tl.static_range(ITEM_WIDTH):
            tl.store(fields + field, item[field], mask=first + block < end)
    end = tl.where(own == batch, most_listed, first_listed + own_count * (own_splits > 1))
    for first in range(first_listed, end, _BLOCK):
        token = first + block - first_listed
        entry = (own_token + token, own_splits, first_state + token * own_splits)
        store_split_tokens(split_tokens, first + block, entry, first + block < end)


@triton.jit
def _measure(sequence: tl.tensor, ragged: tl.tuple, falls: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """Return a sequence's first token, its numbers of tokens and of tiles, and the keys that its middle token sees."""
    lengths, stride, reach, gqa_ratio, tile_rows = sizes
    first_token, count = tokens_of(sequence, ragged, falls)
    length = tl.load(lengths + sequence.to(tl.int64) * stride, mask=(sequence >= 0) & (sequence < ragged[2]), other=0)
    keys = tl.minimum(tl.maximum(length, count // 2) - count // 2, reach).to(tl.int32)
    return first_token, count, tl.cdiv(count * gqa_ratio, tile_rows), keys


@triton.jit
def _count_splits(keys: tl.tensor, limits: tl.tuple) -> tl.tensor:
    """Keys of 1.6 shares get two splits. Rounding down would halve the splits of a sequence just below the mean."""
    share, shortest, most = limits
    splits = ((keys + share * 2 // 5) // share).to(tl.int32)
    return tl.maximum(tl.minimum(tl.minimum(splits, keys // shortest), most), 1)
