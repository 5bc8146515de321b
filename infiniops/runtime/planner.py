"""Turning the `Plan` of one call into a `CachedPlan`, which serves every call like it.

The operator runs on aliases of its tensors, each with a storage of its own, and launches nothing. The storage of a
pointer slot's tensor then names the argument that it belongs to, even if it is a view and the arguments overlap.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..backend import QuantizedWeight
from ..backend.plan import Plan, without_plan_cache
from ..utils.arithmetic import ceil_div
from ..utils.storage import with_own_storage
from ..utils.torch_internals import allocate_bytes, current_gpu, current_stream, empty_on_current_gpu

_WORKSPACE_ALIGNMENT = 512
"""Each workspace starts where a tensor of its own could."""

plan_in_progress: ContextVar[Plan | None] = ContextVar("plan_in_progress", default=None)
"""While this holds a plan, operators add their launches to it and run nothing."""


class Uncacheable(Exception):
    """The call needs more than launches on its own tensors and new ones."""


class Pointer(NamedTuple):
    buffer: int
    """An index among the call's tensors, then its new results, then its workspace."""
    offset: int


class CachedPlan(NamedTuple):
    launches: Sequence[tuple[Callable[[Sequence[int]], None], Sequence[Pointer]]]
    results: Sequence[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    """The shape, strides and dtype of each new result."""
    workspace_bytes: int
    returned: int | list[int | None] | None
    """Which buffers the operator returns: one, a tuple of them, or none."""
    out: int | None
    """The buffer of the `out` argument, if there is one."""

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        """Launch on a call's tensors and their addresses. Both lists grow by the new buffers."""
        launches, results, workspace_bytes, returned, out = self
        for shape, strides, dtype in results:
            tensors.append(tensor := empty_on_current_gpu(shape, strides, dtype))
            addresses.append(tensor.data_ptr())
        if workspace_bytes:  # This is how a tensor is allocated and dropped, without the cost of making one.
            addresses.append(allocate_bytes(workspace_bytes, current_stream(current_gpu())))
        try:
            for run, pointers in launches:
                run([addresses[buffer] + offset for buffer, offset in pointers])
        finally:
            if workspace_bytes:
                torch.cuda.caching_allocator_delete(addresses[-1])
        if out is not None:
            torch.autograd.graph.increment_version(tensors[out])
        if isinstance(returned, int):
            return tensors[returned]
        return returned and tuple(None if index is None else tensors[index] for index in returned)


def plan_call(operator: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> CachedPlan | None:
    """The call's plan, or None if it cannot be cached. Its tensors count in order, with those of weights last."""
    aliases: list[Tensor] = []

    def alias(value: Any) -> Any:
        if isinstance(value, Tensor):
            aliases.append(value := with_own_storage(value))
        return value

    def alias_weight(weight: Any) -> Any:
        return replace(weight, **{name: alias(each) for name, each in vars(weight).items()})

    values = [*map(alias, (*args, *kwargs.values()))]
    values = [alias_weight(value) if isinstance(value, QuantizedWeight) else value for value in values]
    token = plan_in_progress.set(plan := Plan())
    try:
        with without_plan_cache():
            result = operator(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        return _bind_pointers(plan, aliases, result) if plan.cacheable else None
    except Uncacheable:
        return None
    finally:
        plan_in_progress.reset(token)


def _bind_pointers(plan: Plan, arguments: list[Tensor], result: Any) -> CachedPlan:
    """The operator's outputs are among the plan's workspaces. Those that it returns become tensors of their own."""
    parts = result if isinstance(result, tuple) else (result,)
    results = [part for part in parts if part is not None and id(part) not in map(id, arguments)]
    buffers = [*arguments, *results]
    # Where the first byte of each storage lies, counted from the first element of its buffer.
    origins = {each.untyped_storage(): Pointer(index, -_byte_offset(each)) for index, each in enumerate(buffers)}
    workspaces = [each.untyped_storage() for each in plan.workspaces]
    if len(origins) < len(buffers) or not all(_is_whole_of(each, workspaces) for each in results):
        raise Uncacheable
    workspace_bytes = 0
    for storage in workspaces:
        if storage not in origins:
            origins[storage] = Pointer(len(buffers), workspace_bytes)
            workspace_bytes += _WORKSPACE_ALIGNMENT * ceil_div(storage.nbytes() or 1, _WORKSPACE_ALIGNMENT)

    def pointer(tensor: Tensor) -> Pointer:
        if (origin := origins.get(tensor.untyped_storage())) is None:
            raise Uncacheable  # PyTorch made it, as a copy or a conversion.
        return Pointer(origin.buffer, origin.offset + _byte_offset(tensor))

    indices = [None if part is None else pointer(part).buffer for part in parts]
    return CachedPlan(
        launches=[(run, [*map(pointer, tensors)]) for tensors, run in plan.launches],
        results=[(tuple(each.shape), each.stride(), each.dtype) for each in results],
        workspace_bytes=workspace_bytes,
        returned=indices if isinstance(result, tuple) else indices[0],
        out=indices[0] if isinstance(result, Tensor) and not results else None,
    )


def _is_whole_of(tensor: Tensor, storages: list[UntypedStorage]) -> bool:
    return tensor.untyped_storage() in storages and tensor.nbytes == tensor.untyped_storage().nbytes()


def _byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize
