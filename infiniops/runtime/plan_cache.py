"""The plan cache, which skips the checks, the dispatch and the planning of a call that is like an earlier one.

Those steps take several times as long as a small kernel. They depend on all of a call except its tensors' contents and
addresses, so that is the cache's key. Of the addresses, it holds their alignment and which of them are equal.
"""

from collections.abc import Callable
from functools import cache, wraps
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from ..backend import QuantizedWeight
from ..backend.plan import ALIGNMENT, caching_plans
from ..utils.torch_internals import (
    count_dispatch_modes,
    current_gpu,
    has_only_a_default_device,
    is_profiling,
    is_tracing,
    is_transforming,
    without_top_function_mode,
)
from .dispatch import forced_backend
from .planner import CachedPlan, plan_call

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_PLANS = 16384
_TENSORS = frozenset({Tensor, nn.Parameter})
_CONSTANTS = frozenset({bool, int, float, str, torch.dtype})

_plans: dict[tuple[Any, ...], CachedPlan | None] = {}
"""None marks a call whose plan cannot be cached."""


def with_plan_cache(operator: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap a function that calls operators. If it returns one of its arguments alone, that is its `out`."""

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if torch.compiler.is_compiling():
            return operator(*args, **kwargs)
        if has_torch_function_unary(None):  # None overrides nothing, so this asks only about modes.
            if not has_only_a_default_device():
                return operator(*args, **kwargs)
            with without_top_function_mode():  # A default device means nothing to an operator, and slows it down.
                return call(*args, **kwargs)
        if not (found := _signature(operator, args, kwargs)):
            return operator(*args, **kwargs)
        key, tensors, addresses = found
        if (plan := _plans.get(key)) is None and key not in _plans:
            if len(_plans) >= _MOST_PLANS:
                _plans.clear()
            on_one_device = len({tensor.device for tensor in tensors}) == 1  # If not, the operator's checks say so.
            plan = _plans[key] = plan_call(operator, args, kwargs) if on_one_device else None
        if plan is None or (plan.out is not None and _shares_storage(tensors[plan.out], tensors)):
            return operator(*args, **kwargs)
        return plan.run(tensors, addresses)

    # torch.compile limits how often it compiles one code object, so each operator needs its own.
    call.__code__ = call.__code__.replace(co_name=operator.__name__)
    return wraps(operator)(call)


def _signature(
    operator: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], list[Tensor], list[int]] | None:
    """The call's key, its tensors and their addresses; or None if it must take the slow path."""
    values, tensors, addresses = [*args, *kwargs.values()], [], []
    if not values or not _on_current_gpu(values[0]) or _is_observed():
        return None
    key: list[Any] = [operator, forced_backend(), *kwargs]
    tracks_gradients = torch.is_grad_enabled()
    for value in values:
        kind: type = type(value)
        if value is None:
            key.append(None)
        elif kind in _TENSORS:
            if (tracks_gradients and value.requires_grad) or value.is_neg():
                return None
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            key += value.shape, value.stride(), value.dtype, value.device, address % ALIGNMENT
        elif kind in _CONSTANTS:
            key += kind, value
        elif kind is list and all(type(each) is int for each in value):  # A custom op gets `SymInt[]` as a list.
            key.append(tuple(value))
        elif weight_fields := _weight_fields(kind):
            get_fields, constants = weight_fields
            fields = get_fields(value)
            key += kind, fields[:constants]
            values += fields[constants:]
        else:
            return None
    if len(set(addresses)) < len(addresses):
        key.append(tuple(map(addresses.index, addresses)))
    return tuple(key), tensors, addresses


@cache
def _weight_fields(kind: type) -> tuple[Callable[[Any], tuple[Any, ...]], int] | None:
    """For a weight format, a getter of its constants and then its tensors, and the number of constants."""
    if not issubclass(kind, QuantizedWeight):
        return None
    constants = ("shape", "layout", *kind.setting_fields)
    return attrgetter(*constants, *kind.tensor_fields), len(constants)


def _on_current_gpu(value: Any) -> bool:
    return type(value) in _TENSORS and value.is_cuda and value.get_device() == current_gpu()


def _is_observed() -> bool:
    """Whether a mode, a tracer, a transform, the profiler or one of our own tools has to see the call."""
    return bool(
        count_dispatch_modes() or is_tracing() or is_transforming() or is_profiling() or not caching_plans.get()
    )


def _shares_storage(out: Tensor, tensors: list[Tensor]) -> bool:
    """Whether `out` may overlap another of the call's tensors, and so has to be filled through a copy."""
    return [each.untyped_storage() for each in tensors].count(out.untyped_storage()) > 1
