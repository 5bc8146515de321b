"""Repeating a call's launches without the Python that led to them, which takes several times as long as a small kernel.

Checks, dispatch and launchers look at all of a call but its tensors' contents and addresses. So where a call came down
to launches on nothing but its own tensors and new ones, the next one like it is those launches with other addresses.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext

from ..backend.plan import Places, Step, steps, the_long_way
from ..formats.w4 import W4Weight
from .dispatch import forced_backend

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_KEPT = 4096
_ALIGNMENT = 16
"""No launcher tells addresses apart that differ by a multiple of this."""
_LOWEST_ADDRESS = 2**32
"""An integer this large that is not a known tensor's address may be that of a copy, and rules the shortcut out."""
_TENSORS = frozenset({Tensor, nn.Parameter})
_CONSTANTS = frozenset({bool, int, float, str, torch.dtype})
_new_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""How Inductor's code allocates, which skips the dispatcher."""


def with_shortcuts(operator: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a public operator. If it returns one of its arguments alone, that is its `out`."""
    known: dict[tuple[Any, ...], _Shortcut | None] = {}

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if torch.compiler.is_compiling():
            return operator(*args, **kwargs)
        if torch._C._is_torch_function_mode_enabled():
            if [*map(type, _get_current_function_mode_stack())] != [DeviceContext]:
                return operator(*args, **kwargs)
            with _pop_mode_temporarily():  # A default device means nothing to an operator, and slows it down.
                return call(*args, **kwargs)
        if not (found := _likeness(args, kwargs)):
            return operator(*args, **kwargs)
        key, tensors, addresses = found
        shortcut = known.get(key)
        if shortcut and (shortcut.out is None or not _shares_storage(tensors[shortcut.out], tensors)):
            return shortcut.take(tensors, addresses)
        if key in known:
            return operator(*args, **kwargs)
        with the_long_way() as listed:
            result = operator(*args, **kwargs)
        if len(known) >= _MOST_KEPT:
            known.clear()
        if not _shares_storage(result, tensors):  # Such an `out` was filled through a copy, and the next may not be.
            known[key] = _Shortcut.find(listed, tensors, result)
        return result

    # torch.compile limits how often it compiles one code object, so each operator needs its own.
    call.__code__ = call.__code__.replace(co_name=operator.__name__)
    return wraps(operator)(call)


def _likeness(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor], list[int]] | None:
    """All that the long way depends on, the call's tensors, and their addresses; or None for a call that must go it."""
    values, tensors, addresses = [*args, *kwargs.values()], [], []
    if not values or not _on_current_gpu(values[0]) or _is_watched():
        return None
    key: list[Any] = [forced_backend(), *kwargs]
    tracks_gradients = torch.is_grad_enabled()
    for value in values:
        kind = type(value)
        if value is None:
            key.append(None)
        elif kind in _TENSORS:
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
    key += map(addresses.index, addresses)  # Which tensors start together.
    return tuple(key), tensors, addresses


def _on_current_gpu(value: Any) -> bool:
    return type(value) in _TENSORS and value.is_cuda and value.get_device() == torch._C._cuda_getDevice()


def _is_watched() -> bool:
    """Whether a mode, a tracer, a transform, the profiler or one of our own tools has to see the call."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._profiler_enabled()
        or steps.get() is not None
    )


def _shares_storage(out: Any, tensors: list[Tensor]) -> bool:
    """With another of the call's tensors."""
    return isinstance(out, Tensor) and [each.untyped_storage() for each in tensors].count(out.untyped_storage()) > 1


class _Shortcut(NamedTuple):
    """Tensors are counted from the call's own, through its new results, to those between its launches."""

    new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: Sequence[tuple[Callable[[Places, list[int]], None], Places]]
    returned: int | list[int | None] | None
    out: int | None

    @classmethod
    def find(cls, listed: list[Step], own: list[Tensor], result: Any) -> Self | None:
        parts = result if isinstance(result, tuple) else (result,)
        results = [part for part in parts if part is not None and id(part) not in map(id, own)]
        tensors, launches = [*own, *results], []
        for step in listed:
            if step is None:
                return None
            if isinstance(step, Tensor):
                tensors.append(step)
                continue
            addresses = [tensor.data_ptr() for tensor in tensors]
            large = [(place, each) for place, each in enumerate(step.integers) if each >= _LOWEST_ADDRESS]
            if any(0 < each < _LOWEST_ADDRESS for each in addresses) or any(each not in addresses for _, each in large):
                return None
            launches.append((step.repeat, [(place, addresses.index(each)) for place, each in large]))
        indices = [None if part is None else [*map(id, tensors)].index(id(part)) for part in parts]
        used = {tensor for _, places in launches for _, tensor in places}
        if not launches or not {None, *used}.issuperset(indices):  # Something else filled a result.
            return None
        returned = indices if isinstance(result, tuple) else indices[0]
        new = [(tuple(each.shape), each.stride(), each.dtype) for each in tensors[len(own) :]]
        return cls(new, launches, returned, indices[0] if isinstance(result, Tensor) and not results else None)

    def take(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        new, launches, returned, out = self
        for shape, strides, dtype in new:
            tensors.append(tensor := _new_on_current_gpu(shape, strides, dtype))
            addresses.append(tensor.data_ptr())
        for repeat, places in launches:
            repeat(places, addresses)
        if out is not None:
            torch.autograd.graph.increment_version(tensors[out])
        if isinstance(returned, int):
            return tensors[returned]
        return returned and tuple(None if index is None else tensors[index] for index in returned)
