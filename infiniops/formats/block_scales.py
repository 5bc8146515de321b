"""Scales that each cover 128 columns of a token, or 128 x 128 elements of a weight. Edge blocks may be short."""

from torch import Tensor

from ..utils.arithmetic import ceil_div

BLOCK = 128


def count_blocks(size: int) -> int:
    return ceil_div(size, BLOCK)


def spread(scales: Tensor, *sizes: int) -> Tensor:
    """Broadcast block scales to one for each element. Their last `len(sizes)` dimensions run over blocks."""
    for dim, size in enumerate(sizes, start=-len(sizes)):
        scales = scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return scales
