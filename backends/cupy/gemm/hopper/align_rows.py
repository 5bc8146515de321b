"""Launches hopper/align_rows.cu, for operands that the copy engine cannot follow."""

from math import gcd

from torch import Tensor

from infiniops.backend.plan import show
from infiniops.device import Device
from infiniops.utils.arithmetic import ceil_div, strides

from ...jit.kernel import cached_kernel

_THREADS = 256


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and starts on 16 bytes."""
    return tensor.stride(-1) == 1 and _row_alignment(tensor) == 16


def with_aligned_rows(device: Device, tensor: Tensor, shown: bool = True) -> Tensor:
    """A matrix or a stack of them, not empty, or else its copy. One that is `shown` may live as long as the call."""
    if has_aligned_rows(tensor):
        return tensor
    (matrices, rows, k), (*outer, inner), size = (1, *tensor.shape)[-3:], strides(tensor, 3), tensor.itemsize
    unit = gcd(_row_alignment(tensor), k * size, 8) if inner == 1 else size
    transposed = outer[1] == 1
    piece = 32 if transposed else 16  # There neighbours write to different rows, and memory takes 32 bytes at a time.
    pieces = ceil_div(k * size, piece)
    copy = tensor.new_empty((*tensor.shape[:-1], piece * pieces // size))
    if shown:
        show(copy)
    settings = {"THREADS": _THREADS, "TRANSPOSED": transposed, "PIECE_BYTES": piece}
    cached_kernel("hopper/align_rows", device, _THREADS, Unit=f"u{8 * unit}", **settings).launch(
        ceil_div(matrices * rows * pieces, _THREADS),
        *(tensor.data_ptr(), *(each * size // unit for each in outer), inner, copy.data_ptr()),
        *(matrices, rows, k * size // unit, pieces),
    )
    return copy[..., :k]


def _row_alignment(tensor: Tensor) -> int:
    return gcd(16, tensor.data_ptr(), *(tensor.itemsize * each for each in tensor.stride()[:-1]))
