"""Repeating a call's launch without the Python that led to it, which takes several times as long as a small kernel.

Checks, dispatch and launchers look at all of a call but its tensors' contents and addresses. So where a call came down
to one launch, on nothing but its own tensors and results, the next one like it is that launch with other addresses.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from ..dispatch import forced_backend
from ..launches import Launch, launches, the_long_way
from ..w4_weight import W4Weight

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_KEPT = 4096
_ALIGNMENT = 16
"""No launcher tells addresses apart that differ by a multiple of this."""
_LOWEST_ADDRESS = 2**32
"""An integer this large that is not a known tensor's address may be a temporary's, and rules the shortcut out."""
_TENSORS = frozenset({Tensor, nn.Parameter})
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype})


def with_shortcuts(operator: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a public operator whose results are new tensors, or its `out`."""
    known: dict[tuple[Any, ...], _Shortcut | None] = {}

    @wraps(operator)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if torch.compiler.is_compiling() or not (found := _likeness(args, kwargs)):
            return operator(*args, **kwargs)
        key, tensors, addresses = found
        shortcut = known.get(key)
        if shortcut and not shortcut.overwrites_an_operand(tensors):
            return shortcut.take(tensors, addresses)
        if key in known:
            return operator(*args, **kwargs)
        with the_long_way() as listed:
            result = operator(*args, **kwargs)
        if len(known) >= _MOST_KEPT:
            known.clear()
        known[key] = _Shortcut.find(listed, tensors, result)
        return result

    return call


def _likeness(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor], list[int]] | None:
    """All that the long way depends on, the call's tensors, and their addresses; or None for a call that must go it."""
    values, tensors, addresses = [*args, *kwargs.values()], [], []
    if not values or not _on_current_gpu(values[0]) or _is_watched():
        return None
    key: list[Any] = [forced_backend(), *kwargs]
    tracks_gradients = torch.is_grad_enabled()
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            if (tracks_gradients and value.requires_grad) or value.is_neg():
                return None
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            key += value.shape, value.stride(), value.dtype, value.device, address % _ALIGNMENT
        elif kind in _CONSTANTS:
            key += kind, value
        elif kind is W4Weight:
            key += value.shape, value.group_size, value.layout
            values += value.codes, value.scales, value.zeros, value.order
        else:
            return None
    return (*key, *map(addresses.index, addresses)), tensors, addresses  # Last, which tensors start together.


def _on_current_gpu(value: Any) -> bool:
    return type(value) in _TENSORS and value.is_cuda and value.get_device() == torch._C._cuda_getDevice()


def _is_watched() -> bool:
    """Whether a mode, a tracer, a transform, the profiler or one of our own tools has to see the call."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or launches.get() is not None
    )


class _Shortcut(NamedTuple):
    repeat: Callable[[list[tuple[int, int]]], None]
    places: list[tuple[int, int]]
    """Which integer is the address of which tensor. New results are counted after the call's own tensors."""
    new_results: list[tuple[tuple[int, ...], torch.dtype]]
    out: int | None
    """Which of the call's tensors is its result."""

    @classmethod
    def find(cls, listed: list[Launch], tensors: list[Tensor], result: Any) -> "_Shortcut | None":
        if len(listed) != 1 or not (repeat := listed[0].repeat):
            return None
        out = next((index for index, tensor in enumerate(tensors) if tensor is result), None)
        new = [] if result is None or out is not None else list(result) if isinstance(result, tuple) else [result]
        addresses = [tensor.data_ptr() for tensor in (*tensors, *new)]
        large = [(place, each) for place, each in enumerate(listed[0].integers) if each >= _LOWEST_ADDRESS]
        if any(0 < each < _LOWEST_ADDRESS for each in addresses) or any(each not in addresses for _, each in large):
            return None
        places = [(place, addresses.index(each)) for place, each in large]
        return cls(repeat, places, [(tuple(each.shape), each.dtype) for each in new], out)

    def overwrites_an_operand(self, tensors: list[Tensor]) -> bool:
        if self.out is None:
            return False
        storages = [tensor.untyped_storage() for tensor in tensors]
        return storages.count(storages[self.out]) > 1

    def take(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        results = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self.new_results]
        addresses += map(Tensor.data_ptr, results)
        self.repeat([(place, addresses[tensor]) for place, tensor in self.places])
        if self.out is not None:
            torch.autograd.graph.increment_version(tensors[self.out])
            return tensors[self.out]
        return results[0] if len(results) == 1 else tuple(results) or None
