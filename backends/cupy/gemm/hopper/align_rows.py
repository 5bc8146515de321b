"""Launches hopper/align_rows.cu, for operands that the copy engine cannot follow."""

from math import gcd

from torch import Tensor

from infiniops.backend import Device, Plan
from infiniops.utils.arithmetic import ceil_div, strides

from ...jit.kernel import cached_kernel

_THREADS = 256


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous, and starts on 16 bytes."""
    return tensor.stride(-1) == 1 and _row_alignment(tensor) == 16


def with_aligned_rows(plan: Plan, device: Device, tensor: Tensor, buffer: Tensor | None = None) -> Tensor:
    """A matrix or a stack of them, not empty, or else its copy: in `buffer` if one is given, or in a new workspace."""
    if has_aligned_rows(tensor):
        return tensor
    (matrices, rows, k), (*outer, inner), size = (1, *tensor.shape)[-3:], strides(tensor, 3), tensor.itemsize
    unit, piece = gcd(_row_alignment(tensor), k * size, 8) if inner == 1 else size, _piece_bytes(tensor)
    pieces = ceil_div(k * size, piece)
    copy = aligned_buffer(plan, tensor) if buffer is None else buffer[..., :rows, :]
    settings = {"THREADS": _THREADS, "TRANSPOSED": outer[1] == 1, "VEC_BYTES": piece}
    cached_kernel("gemm/hopper/align_rows", device, _THREADS, Word=f"u{8 * unit}", **settings).plan(
        plan,
        ceil_div(matrices * rows * pieces, _THREADS),
        *(tensor, *(each * size // unit for each in outer), inner, copy),
        *(matrices, rows, k * size // unit, pieces),
    )
    return copy[..., :k]


def aligned_buffer(plan: Plan, tensor: Tensor) -> Tensor:
    """A workspace for the copy of a tensor, or of one like it with fewer rows."""
    piece = _piece_bytes(tensor) // tensor.itemsize
    return plan.workspace(tensor.new_empty((*tensor.shape[:-1], piece * ceil_div(tensor.shape[-1], piece))))


def _piece_bytes(tensor: Tensor) -> int:
    """In a transposed copy neighbouring threads write to different rows, and memory takes 32 bytes at a time."""
    return 32 if tensor.stride(-2) == 1 else 16


def _row_alignment(tensor: Tensor) -> int:
    return gcd(16, tensor.data_ptr(), *(tensor.itemsize * each for each in tensor.stride()[:-1]))
