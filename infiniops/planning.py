"""Arithmetic on sizes that the backends share."""

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Call

EXACT_INT32_TERMS = 2**17 - 1
"""How many int8 products an int32 sum is sure to hold."""

MOST_PARTS = 64
"""Into how many parts attention may cut a sequence."""


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def rows_per_group(call: Call) -> int:
    """The batch that a product's tiles should suit. For groups it is twice the mean, since they are uneven."""
    groups = call.sizes[2] if len(call.sizes) == 3 else 1
    return min(call.rows, next_power_of_two(ceil_div(2 * call.rows, groups or 1)))


def strides(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """With a 0 for each leading dimension that the tensor lacks."""
    return (0,) * (rank - tensor.ndim) + tensor.stride()


class Splits(NamedTuple):
    """Decode attention over sequences cut into equal parts, so that a small batch still fills a GPU.

    The count never depends on the lengths: each block finds its own part on the device, and a captured graph stays
    right as they change. With one part, a kernel writes the result itself and the scratch is empty.
    """

    parts: int
    means: Tensor
    """float32 [B, H, parts, D]: each part's own attention result."""
    log_weights: Tensor
    """float32 [B, H, parts]: log2 of each part's sum of exponentials; -inf for a part with no key."""


def plan_splits(query: Tensor, blocks: int, resident_blocks: int) -> Splits:
    """Cut the work of `blocks` blocks into as many parts as the GPU can hold at once."""
    parts = min(max(resident_blocks // blocks, 1), MOST_PARTS)
    batch, heads, head_dim = query.shape
    shape = (batch, heads, parts if parts > 1 else 0)
    means = query.new_empty((*shape, head_dim), dtype=torch.float32)
    return Splits(parts, means, query.new_empty(shape, dtype=torch.float32))
