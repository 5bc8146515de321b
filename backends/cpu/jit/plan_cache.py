"""Planning an operator once for all the calls that differ only in their tensors' addresses and contents.

The runtime's own cache serves only GPUs, since it also skips the checks, which on a CPU look at the values of indices.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.utils.storage import byte_offset, with_own_storage

from .program import Program

_MOST_PLANS = 4096
_CACHE_LINE = 64


def cached(planner: Callable[..., None]) -> Callable[..., None]:
    """Wrap an `Implementation.plan`. The result adds one launch, on the call's tensors and one workspace."""
    plans: dict[tuple[Any, ...], tuple[Program, int] | None] = {}

    def plan_once(plan: Plan, call: Call, *arguments: Any) -> None:
        facts, tensors = [call.device.instruction_set, torch.get_num_threads()], list[Tensor]()
        _collect(arguments, facts, tensors)
        addresses = [*map(Tensor.data_ptr, tensors)]
        facts += map(addresses.index, addresses)  # A plan may depend on which of them are equal.
        if (found := plans.get(key := tuple(facts))) is None and key not in plans:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            found = plans[key] = _plan_on_aliases(planner, call, arguments)
        if found is None:
            planner(plan, call, *arguments)
            return
        program, workspace_bytes = found
        if workspace_bytes:
            tensors.append(plan.workspace(tensors[0].new_empty(workspace_bytes, dtype=torch.uint8)))
        plan.launch(tensors, program)

    return plan_once


def _collect(values: Any, facts: list[Any], tensors: list[Tensor]) -> None:
    """List the tensors, and all else that a plan depends on. Operands and weights are dataclasses."""
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            facts += value.shape, value.stride(), value.dtype
        elif fields := getattr(value, "__match_args__", None):
            facts.append(type(value))
            _collect([getattr(value, name) for name in fields], facts, tensors)
        else:
            facts.append(value)


def _plan_on_aliases(planner: Callable[..., None], call: Call, arguments: Any) -> tuple[Program, int] | None:
    """Return the program and the size of its workspace, or None if PyTorch has to copy an operand.

    Each alias has a storage of its own, which tells the argument that a view came from even if the arguments overlap.
    """
    origins: dict[torch.UntypedStorage, tuple[int, int]] = {}

    def alias(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = with_own_storage(value)
            origins[value.untyped_storage()] = len(origins), -byte_offset(value)
        elif fields := getattr(value, "__match_args__", None):
            value = type(value)(*(alias(getattr(value, name)) for name in fields))
        return value

    planner(plan := Plan(), call, *map(alias, arguments))
    workspace, workspace_bytes, parts = len(origins), 0, list[Any]()
    for each in plan.workspaces:
        origins[each.untyped_storage()] = workspace, workspace_bytes
        workspace_bytes += _CACHE_LINE * (each.nbytes // _CACHE_LINE + 1)
    for tensors, program in plan.launches:
        if not all(each.untyped_storage() in origins for each in tensors):
            return None
        places = [(*origins[each.untyped_storage()], byte_offset(each)) for each in tensors]
        parts.append((program, [(index, origin + offset) for index, origin, offset in places]))
    return Program.join(parts), workspace_bytes
