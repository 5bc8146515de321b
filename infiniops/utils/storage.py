"""Aliasing a tensor's memory."""

from torch import Tensor


def with_own_storage(view: Tensor) -> Tensor:
    """The same elements under a new storage object: a slice of a storage is another storage over the same memory."""
    return view.new_empty(0).set_(view.untyped_storage()[:], view.storage_offset(), view.shape, view.stride())


def byte_offset(tensor: Tensor) -> int:
    """How far into its storage a tensor starts."""
    return int(tensor.storage_offset()) * tensor.itemsize
