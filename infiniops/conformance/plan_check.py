"""Exposing a plan that keeps an address of the call that it was made for, instead of taking it from a pointer slot."""

from typing import Any

from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode


class PlanOnCopies(TorchFunctionMode):
    """Has each custom op make its plan on copies of its tensors, which are zeroed before the real call."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[UntypedStorage] = []  # They are kept, so that no other tensor takes their addresses.

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "infiniops":
            storages = {arg.untyped_storage() for arg in args if isinstance(arg, Tensor)}
            copies: dict[UntypedStorage, Any] = dict(zip(storages, map(UntypedStorage.clone, storages), strict=True))
            func(*(_view_of(copies[arg.untyped_storage()], arg) if isinstance(arg, Tensor) else arg for arg in args))
            self._copies += (copy.fill_(0) for copy in copies.values())
        return func(*args, **kwargs or {})


def _view_of(storage: UntypedStorage, like: Tensor) -> Tensor:
    """The view has the same strides, alignment and aliases, which are part of a plan's key."""
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())
