"""Turning the `Plan` of one call into a `CachedPlan`, which serves every call like it.

The operator runs on aliases of its tensors, each with a storage of its own, and launches nothing. The storage of a
pointer slot's tensor then names the argument that it belongs to, even if it is a view and the arguments overlap.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..backend import QuantizedWeight
from ..backend.plan import Plan, without_plan_cache
from ..utils.arithmetic import ceil_div
from ..utils.storage import byte_offset, with_own_storage
from ..utils.torch_internals import allocate_bytes, current_gpu, current_stream, empty_on_current_gpu

_WORKSPACE_ALIGNMENT = 512
"""Each workspace starts where a tensor of its own could."""

plan_in_progress: ContextVar[Plan | None] = ContextVar("plan_in_progress", default=None)
"""While this holds a plan, operators add their launches to it and run nothing."""


class Uncacheable(Exception):
    """The call needs more than launches on its own tensors and new ones."""


Pointer = tuple[int, int]
"""A buffer and a byte offset into it. The buffers are the call's tensors, then its new results, then its workspace."""


@dataclass(frozen=True, slots=True)
class CachedPlan:
    launches: Sequence[tuple[Callable[[Sequence[int]], None], Callable[[list[int]], Sequence[int]]]]
    """Each launch, and what selects the addresses for its pointer slots."""
    interior_pointers: Sequence[Pointer]
    """The pointers with an offset. Their addresses follow those of the buffers."""
    results: Sequence[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    """The shape, strides and dtype of each new result."""
    workspace_bytes: int
    returned: int | list[int | None] | None
    """Which buffers the operator returns: one, a tuple of them, or none."""
    out: int | None
    """The buffer of the `out` argument, if there is one."""

    def run(self, tensors: list[Tensor], addresses: list[int]) -> Any:
        """Launch on a call's tensors and their addresses. Both lists grow by the new buffers."""
        workspace_bytes, returned = self.workspace_bytes, self.returned
        for shape, strides, dtype in self.results:
            tensors.append(tensor := empty_on_current_gpu(shape, strides, dtype))
            addresses.append(tensor.data_ptr())
        if workspace_bytes:  # This is how a tensor is allocated and dropped, without the cost of making one.
            addresses.append(workspace := allocate_bytes(workspace_bytes, current_stream(current_gpu())))
        for buffer, offset in self.interior_pointers:
            addresses.append(addresses[buffer] + offset)
        try:
            for run, select in self.launches:
                run(select(addresses))
        finally:
            if workspace_bytes:
                torch.cuda.caching_allocator_delete(workspace)
        if self.out is not None:
            torch.autograd.graph.increment_version(tensors[self.out])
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

    values = [*map(alias, (*args, *kwargs.values()))]
    values = [value.map_tensors(alias) if isinstance(value, QuantizedWeight) else value for value in values]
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
    origins = {each.untyped_storage(): (index, -byte_offset(each)) for index, each in enumerate(buffers)}
    workspaces = [each.untyped_storage() for each in plan.workspaces]
    if len(origins) < len(buffers) or not all(_is_whole_of(each, workspaces) for each in results):
        raise Uncacheable
    workspace_bytes = 0
    for storage in workspaces:
        if storage not in origins:
            origins[storage] = len(buffers), workspace_bytes
            workspace_bytes += _WORKSPACE_ALIGNMENT * ceil_div(storage.nbytes() or 1, _WORKSPACE_ALIGNMENT)

    def pointer(tensor: Tensor) -> Pointer:
        if tensor.untyped_storage() not in origins:
            raise Uncacheable  # PyTorch made it, as a copy or a conversion.
        buffer, origin = origins[tensor.untyped_storage()]
        return buffer, origin + byte_offset(tensor)

    indices = [None if part is None else pointer(part)[0] for part in parts]
    launches = [(run, [*map(pointer, tensors)]) for tensors, run in plan.launches]
    interior = sorted({each for _, pointers in launches for each in pointers if each[1]})
    known = [*((buffer, 0) for buffer in range(len(buffers) + bool(workspace_bytes))), *interior]
    places = {each: place for place, each in enumerate(known)}
    return CachedPlan(
        launches=[(run, _selector([places[each] for each in pointers])) for run, pointers in launches],
        interior_pointers=interior,
        results=[(tuple(each.shape), each.stride(), each.dtype) for each in results],
        workspace_bytes=workspace_bytes,
        returned=indices if isinstance(result, tuple) else indices[0],
        out=indices[0] if isinstance(result, Tensor) and not results else None,
    )


def _selector(places: list[int]) -> Callable[[list[int]], Sequence[int]]:
    """`itemgetter` is the fastest way, but gives a sequence only for two places or more."""
    return itemgetter(*places) if len(places) > 1 else lambda addresses: [addresses[place] for place in places]


def _is_whole_of(tensor: Tensor, storages: list[UntypedStorage]) -> bool:
    return tensor.untyped_storage() in storages and tensor.nbytes == tensor.untyped_storage().nbytes()
