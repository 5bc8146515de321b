"""Arithmetic on sizes that the backends share."""

from torch import Tensor

from ..backend import Call

EXACT_INT32_TERMS = 2**17 - 1
"""How many int8 products an int32 sum is sure to hold."""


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
