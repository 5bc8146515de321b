"""Act-order (GPTQ's `desc_act`): sorting columns by group, so that kernels see only contiguous groups of one width.

This example has a width of 2. Group 0 is short and is padded, group 1 is empty and is dropped, and group 2 is split:

    g_idx    2  0  2  2  2
    order    1 -1 | 0  2 | 3  4
    groups   0    | 2    | 2
"""

from typing import NamedTuple

import torch
from torch import Tensor

_NARROW_WIDTHS = (128, 64, 32, 16)
_GROUP_COST = 10
"""A scale and a zero take the room of this many codes."""


class SortedColumns(NamedTuple):
    order: Tensor | None
    """The input column of each stored column, as in `IntegerWeight.order`, or None if no column moves."""
    groups: Tensor
    """Which of the given groups each stored group is, or is a part of."""
    width: int


def sort_by_group(g_idx: Tensor, group_size: int) -> SortedColumns:
    """Stored groups are `group_size` wide, or narrower where that saves more padding than it adds scales."""
    if g_idx.is_meta:  # With no values to look at, the groups are taken to be the usual ones.
        return SortedColumns(torch.empty_like(g_idx, dtype=torch.int32), g_idx[::group_size].long(), group_size)
    members, columns = g_idx.long().sort(stable=True)
    counts = members.bincount()
    widths = [group_size, *(width for width in _NARROW_WIDTHS if width < group_size)]
    width = min(widths, key=lambda each: _stored_columns(counts, each) + _GROUP_COST * _stored_groups(counts, each))
    padding = -counts % width
    places = torch.arange(len(g_idx), device=g_idx.device) + (padding.cumsum(0) - padding)[members]
    order = columns.new_full((_stored_columns(counts, width),), -1).index_copy_(0, places, columns)
    groups = torch.repeat_interleave((counts + padding) // width)
    return SortedColumns(None if torch.equal(order, places) else order.int(), groups, width)


def take_columns(matrix: Tensor, order: Tensor) -> Tensor:
    """Gather [rows, K] into [rows, K'], with zeros for padding. Indices are clamped, so none reads out of bounds."""
    return matrix.index_select(1, order.clamp(0, matrix.shape[1] - 1)).masked_fill_(order < 0, 0)


def restore_columns(stored: Tensor, order: Tensor, k: int) -> Tensor:
    """The inverse of `take_columns`. Padding, and any value out of range, lands in a spare column."""
    places = order.where(order >= 0, k).clamp(max=k).long()
    return stored.new_zeros(len(stored), k + 1).index_copy_(1, places, stored)[:, :k].contiguous()


def is_order(order: Tensor, k: int) -> bool:
    """Whether `order` holds each of `k` columns once, and otherwise only -1."""
    return torch.equal(order[order != -1].sort().values, torch.arange(k, dtype=order.dtype, device=order.device))


def _stored_groups(counts: Tensor, width: int) -> int:
    return int(((counts + width - 1) // width).sum())


def _stored_columns(counts: Tensor, width: int) -> int:
    """Count the columns with their padding. If only the last group is short, it needs no padding."""
    return width * _stored_groups(counts, width) if (counts[:-1] % width).any() else int(counts.sum())
