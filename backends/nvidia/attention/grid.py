"""The attention kernel's grid: a program for each tile of rows, part of the values, KV head and split of the keys."""

from typing import NamedTuple

from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.utils.arithmetic import ceil_div

from .load_balance import Balance, plan_balance
from .ragged import likely_tiles, most_tiles
from .split_kv import Splits, balanced_splits, even_splits
from .tiling import Tiling


class Grid(NamedTuple):
    programs: int
    splits: Splits
    shortest_split: int | None = None
    """The fewest keys that a prefill gives a split."""
    balance: Balance | None = None


def decode_grid(plan: Plan, call: Call[Attention], tiling: Tiling, operands: AttentionDecode, out: Tensor) -> Grid:
    (heads, kv_heads, _), batch = call.problem, len(operands.seq_lens)
    tiles = ceil_div(operands.tokens * heads // kv_heads, tiling.rows)
    per_split = tiles * ceil_div(operands.value_dim, tiling.value_dim) * kv_heads
    room = tiling.room(call.device) // per_split
    # With so few sequences, even splits give each of them a program in every SM, whatever the others' lengths.
    if batch <= tiling.programs_per_sm or room < 2:
        most = max(ceil_div(operands.capacity, tiling.keys), 16)  # Past 16 splits, those that stay empty cost time.
        splits = even_splits(plan, out, room // batch, most, counted=False)
        return Grid(batch * splits.most * per_split, splits)
    balance = plan_balance(batch, room)
    splits = balanced_splits(plan, out, room // batch, balance.groups * balance.split_items * operands.tokens * heads)
    return Grid(balance.items(batch) * per_split, splits, balance=balance)


def prefill_grid(plan: Plan, call: Call[Attention], tiling: Tiling, batch: int, capacity: int, out: Tensor) -> Grid:
    (heads, kv_heads, _), tokens, room = call.problem, len(out), tiling.room(call.device)
    ratio, per_tile = heads // kv_heads, ceil_div(out.shape[-1], tiling.value_dim) * kv_heads
    busy = likely_tiles(tokens, ratio, batch, tiling.rows) * per_tile
    shortest = max(busy * tiling.rows // 32, tiling.keys)  # The more programs there are, the more their states cost.
    splits = even_splits(plan, out, _prefill_splits(room, busy), max(capacity // shortest, 1), counted=True)
    return Grid(most_tiles(tokens * ratio, batch, tiling.rows) * per_tile * splits.most, splits, shortest)


def _prefill_splits(room: int, programs: int) -> int:
    """The splits that fill the GPU. Where two are just too many, three fill it twice."""
    return max(room // programs, 3 if 3 * programs <= 2 * room else 1)
