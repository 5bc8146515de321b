"""Describing tensors to a kernel: their fields in its argument struct, and the settings that follow from them."""

import torch
from torch import Tensor

from infiniops.utils.arithmetic import ceil_div, strides

from .kernel import Field


def dtype_of(tensor: Tensor | None, absent: torch.dtype = torch.float32) -> torch.dtype:
    """Return a tensor's dtype for a kernel's settings, in which an absent operand needs one too."""
    return absent if tensor is None else tensor.dtype


def view(tensor: Tensor | None, rank: int = 1) -> tuple[Field, ...]:
    """Return the fields of a `View` (common/types.cuh) of at least `rank` dimensions."""
    if tensor is None:
        return (0,) * (1 + rank)
    return (tensor, *strides(tensor, rank))


def copy_bytes(tensor: Tensor) -> int:
    """Return the widest cp.async, in bytes, that the tensor's rows allow, or 0: COPY_BYTES in common/tile.cuh."""
    *outer, inner = tensor.stride()
    if inner != 1:
        return 0
    elements = tensor.shape[-1]
    for stride in outer:
        elements |= stride
    boundary = tensor.data_ptr() | elements * tensor.element_size()
    return 16 if boundary % 16 == 0 else 4 if boundary % 4 == 0 else 0


def vector_size(*tensors: Tensor | None) -> int:
    """Return the length of the widest vectorized access that all the tensors allow (`Vector` in common/types.cuh)."""
    given = [tensor for tensor in tensors if tensor is not None]
    return 16 // min(each.itemsize for each in given) if all(copy_bytes(each) == 16 for each in given) else 1


def tile_bytes(rows: int, row_bytes: int) -> int:
    """Return the size of a `Tile` (common/tile.cuh), whose rows are padded to 128 bytes."""
    return rows * 128 * ceil_div(row_bytes, 128)
