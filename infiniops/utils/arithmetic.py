"""Integer arithmetic on sizes and strides."""

from torch import Tensor

EXACT_INT32_TERMS = 2**17 - 1
"""How many int8 products an int32 sum is sure to hold."""


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def columns_per_group(group_size: int, k: int) -> int:
    """The width of the first group in a row of `k`. A group size of -1 means the whole row."""
    return k if group_size == -1 else min(group_size, k)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def strides(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """The strides as `rank` of them, with a 0 for each leading dimension that the tensor lacks."""
    return (0,) * (rank - tensor.ndim) + tensor.stride()
