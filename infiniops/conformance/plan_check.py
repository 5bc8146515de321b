"""Exposing a plan that keeps an address of the call that it was made for, instead of taking it from a pointer slot."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class PlanOnCopies(TorchFunctionMode):
    """Has each custom op make its plan on copies of its tensors, which are zeroed before the real call."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[Tensor] = []  # They are kept, so that no other tensor takes their addresses.

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "infiniops":
            func(*(self._copy(arg) if isinstance(arg, Tensor) else arg for arg in args))
            for copy in self._copies:
                copy.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return func(*args, **kwargs or {})

    def _copy(self, tensor: Tensor) -> Tensor:
        """The copy has the same strides and alignment, which are part of a plan's key."""
        storage = tensor.untyped_storage().clone()
        self._copies.append(tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))
        return self._copies[-1]
