"""Load balancing for a decoding batch: a sequence gets splits in proportion to its keys.

Every program works that out from the lengths, on the device, so one captured graph serves any of them. A *work item* is
one split of one sequence. The split sequences are the longest, so their items come first, and then one item for each
sequence. A program reads at most 256 lengths, so a larger batch is balanced in groups, by `sequence % groups`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from infiniops.utils.arithmetic import ceil_div

_LARGEST_GROUP = 256
_ROUNDING = tl.constexpr(0.4)
"""A sequence with 1.6 shares gets two splits. Rounding down would halve the splits of one just below the mean."""


class Balance(NamedTuple):
    groups: int
    shares: int
    """A group's keys make this many equal shares, and each split takes about one."""
    split_items: int
    """The most work items that a group's split sequences can have. That is when every one has just rounded up to 2."""

    def items(self, batch: int) -> int:
        """The work items to launch. Those that the lengths leave spare return at once."""
        return self.groups * (self.split_items + ceil_div(batch, self.groups))


def plan_balance(batch: int, wave: int) -> Balance:
    """`wave` work items run at once. Sequences of equal lengths get as many splits as fit in one wave."""
    groups = ceil_div(batch, _LARGEST_GROUP)
    shares = min(wave, max(wave // batch, 1) * ceil_div(batch, groups))
    return Balance(groups, shares, int(shares * 2 / (2 - _ROUNDING.value)) + 1)


def group_size(batch: int) -> int:
    """How many lengths a program reads. Each warp can sum 32 by itself, with no barrier."""
    return 32 if batch <= 32 else _LARGEST_GROUP


@triton.jit
def find_split(
    item: tl.tensor, balance: tl.tuple, sequences: tl.tuple, most: tl.tensor, KEYS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Return a work item's sequence, its split, the sequence's number of splits, and the place of its first state.

    `sequences` is `(lengths, their stride, B, the most keys that one reads)`, and none gets more than `most` splits. A
    spare item's sequence is B or more.
    """
    groups, shares, split_items = balance
    lengths, stride, batch, reach = sequences
    group, item, members = item % groups, item // groups, tl.arange(0, GROUP)
    each = (members * groups + group).to(tl.int64)
    keys = tl.load(lengths + each * stride, mask=each < batch, other=0)
    steps = tl.ceil(tl.minimum(tl.maximum(keys, 0), reach).to(tl.float32) * (1 / KEYS))
    splits = tl.minimum(steps * (shares / tl.maximum(tl.sum(steps), 1)) + _ROUNDING, steps).to(tl.int32)
    splits = tl.where(splits > 1, tl.minimum(splits, most), 0)  # A whole sequence counts as 0 here.
    used = tl.sum(splits)
    if item < used:
        ends = tl.cumsum(splits, 0)
        member, first = tl.sum((ends <= item).to(tl.int32)), tl.max(tl.where(ends <= item, ends, 0))
        count = tl.sum(tl.where(members == member, splits, 0))
    else:
        is_split = tl.sum(tl.where(members == item - used, splits, 0)) > 0
        member, first, count = tl.where(is_split, GROUP, item - used), item, tl.full((), 1, tl.int32)
    return member.to(tl.int64) * groups + group, item - first, count, group * split_items + first
