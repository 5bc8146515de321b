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
    per_split = tiles * tiling.value_parts(operands.value_dim) * kv_heads
    wave = tiling.resident_programs(call.device) // per_split
    # Balancing gains nothing where even splits give each sequence a program in every SM, or where one split does.
    if batch <= tiling.programs_per_sm or wave < 2:
        # Splits beyond the capacity stay empty. Up to 16 cost no time, and more are not launched.
        most = max(ceil_div(operands.capacity, tiling.keys), 16)
        splits = even_splits(plan, out, wave // batch, most, counted=False)
        return Grid(batch * splits.most * per_split, splits)
    balance = plan_balance(batch, wave)
    splits = balanced_splits(plan, out, wave // batch, balance.groups * balance.split_items * operands.tokens * heads)
    return Grid(balance.items(batch) * per_split, splits, balance=balance)


def prefill_grid(plan: Plan, call: Call[Attention], tiling: Tiling, batch: int, capacity: int, out: Tensor) -> Grid:
    (heads, kv_heads, _), tokens, resident = call.problem, len(out), tiling.resident_programs(call.device)
    ratio, per_tile = heads // kv_heads, tiling.value_parts(out.shape[-1]) * kv_heads
    busy = likely_tiles(tokens, ratio, batch, tiling.rows) * per_tile
    shortest = max(busy * tiling.rows // 32, tiling.keys)  # The more programs there are, the more their states cost.
    splits = even_splits(plan, out, _prefill_splits(resident, busy), max(capacity // shortest, 1), counted=True)
    return Grid(most_tiles(tokens * ratio, batch, tiling.rows) * per_tile * splits.most, splits, shortest)


def _prefill_splits(resident: int, programs: int) -> int:
    """The splits that fill one wave of `resident` programs, or three if that is more and they fit in two waves."""
    return max(resident // programs, 3 if 3 * programs <= 2 * resident else 1)
