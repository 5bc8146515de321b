"""The attention kernel's grid: a program for each tile of rows, part of the values, KV head and split of the keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.utils.arithmetic import ceil_div

from .load_balance import Balance, plan_balance
from .ragged import likely_tiles, most_tiles
from .schedule import ITEM_WIDTH, Schedule, list_items, most_split_items
from .split_kv import Splits, balanced_splits, even_splits, round_splits
from .tiling import Tiling


class Grid(NamedTuple):
    programs: int
    splits: Splits
    balance: Balance | None = None
    items: Tensor | None = None
    """A prefill's work items."""


def decode_grid(plan: Plan, call: Call[Attention], tiling: Tiling, operands: AttentionDecode, out: Tensor) -> Grid:
    (heads, kv_heads, _), batch = call.problem, len(operands.seq_lens)
    tiles = ceil_div(operands.tokens * heads // kv_heads, tiling.rows)
    per_split = tiles * tiling.value_parts(operands.value_dim) * kv_heads
    wave = tiling.resident_programs(call.device) // per_split
    # Balancing gains nothing where even splits give each sequence a program in every SM, or where one split does.
    if batch <= tiling.programs_per_sm or wave < 2:
        # Splits beyond the capacity stay empty. Up to 16 cost no time, and more are not launched.
        most = max(ceil_div(operands.capacity, tiling.keys), 16)
        splits = even_splits(plan, out, wave // batch, most)
        return Grid(batch * splits.most * per_split, splits)
    balance = plan_balance(batch, wave)
    states = balance.groups * balance.split_items * operands.tokens * heads
    splits = balanced_splits(plan, out, wave // batch, states, batch * operands.tokens)
    return Grid(balance.items(batch) * per_split, splits, balance=balance)


def prefill_grid(plan: Plan, call: Call[Attention], tiling: Tiling, operands: AttentionPrefill, out: Tensor) -> Grid:
    """Size the grid for any lengths, and add the kernel that lists its work items to the plan."""
    (heads, kv_heads, _), tokens, batch = call.problem, len(out), len(operands.seq_lens)
    ratio, per_item = heads // kv_heads, tiling.value_parts(operands.value_dim) * kv_heads
    wave = max(tiling.resident_programs(call.device) // per_item, 1)
    busy = min(likely_tiles(tokens, ratio, batch, tiling.rows), wave)  # These tiles run at once without splits.
    # The splits fill one wave. If that allows fewer than three, three that fit in two waves leave fewer SMs idle.
    usual = round_splits(max(wave // busy, 3 if 3 * busy <= 2 * wave else 1))
    shortest = max(busy * per_item * tiling.rows // 32, tiling.keys)  # With more programs, their states cost more.
    split_items = most_split_items(usual * busy)
    states = split_items * min(tiling.rows, tokens * ratio) * kv_heads
    split_tokens = min(split_items // 2 * tiling.rows // ratio, tokens)  # A split tile has at least two items.
    splits = balanced_splits(plan, out, usual, states, split_tokens)
    splits = splits._replace(most=min(splits.most, max(operands.capacity // shortest, 1)))
    count = most_tiles(tokens * ratio, batch, tiling.rows) + (split_items if splits.most > 1 else 0)
    items = plan.workspace(out.new_empty((count, ITEM_WIDTH.value), dtype=torch.int32))
    list_items(plan, call, operands, Schedule(items, tiling.rows, usual * busy, shortest), splits)
    return Grid(count * per_item, splits, items=items)
