"""Tracing a decoding step, which is the CPU's counterpart of capturing a CUDA graph.

A replay runs the step's operators without the Python around them (modules, checks and views), which is otherwise most
of a small model's step. Kernels that follow each other run as one native call. On a GPU, a trace only tells whether a
step is safe to capture.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..backend.plan import bind_launches
from ..runtime.operator import bind_call
from ..runtime.planner import plan_call

_UNREPEATABLE_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}


class Trace:
    """Records one run of `fn`, and replays it in the same memory. It keeps every tensor, so views stay valid."""

    def __init__(self, fn: Callable[[], Tensor]) -> None:
        with _mode_stacks_restored(), _Recorder() as recorder, _ValueWatch() as watch:
            self._output = fn()
        self._recorded, self._steps = recorder.steps, list(_bound(recorder.steps))
        self.repeatable = recorder.repeatable and watch.repeatable
        """A run cannot be replayed if it drew random numbers or passed values between tensors and Python."""

    def __call__(self) -> Tensor:
        for step in self._steps:
            step()
        return self._output


class _Launch(NamedTuple):
    """One of a backend's planned launches, with its addresses and the tensors that they point into."""

    run: Callable[[Sequence[int]], None]
    addresses: Sequence[int]
    tensors: list[Tensor]


def _bound(steps: list[Any]) -> Iterator[Callable[[], object]]:
    for are_launches, alike in groupby(steps, lambda step: isinstance(step, _Launch)):
        group = list(alike)
        yield from bind_launches((each.run, each.addresses) for each in group) if are_launches else group


@contextmanager
def _mode_stacks_restored() -> Iterator[None]:
    """Ctrl-C can land between a mode's push and the `with` block that would pop it."""
    dispatch_depth, function_depth = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    try:
        yield
    finally:
        while torch._C._len_torch_dispatch_stack() > dispatch_depth:
            torch._C._pop_torch_dispatch_stack(None)
        while torch._C._len_torch_function_stack() > function_depth:
            torch._C._pop_torch_function_stack()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object] | _Launch] = []
        self.repeatable = True
        self._workspace = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __enter__(self) -> Self:
        """PyTorch's `__enter__` also saves and restores process-wide flags, which two threads would leave set."""
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # A composite operator is decomposed, as it could hide a read of values and its parts are cheaper to call.
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        run = partial(func, *args, **kwargs or {})
        result, operands = run(), _tensors((args, kwargs))
        self.repeatable &= _is_repeatable(func, operands)
        storages = [operand.untyped_storage() for operand in operands]
        if launch := bind_call(func, args, tuple(_tensors(result))):
            self.steps.extend(self._planned(func, args, operands, result) or [launch])
        elif func._schema.is_mutable:
            self.steps.append(run)
        elif not all(tensor.untyped_storage() in storages for tensor in _tensors(result)):
            self.steps.append(partial(_refill, result, run))
        return result

    def _planned(self, func: Any, args: Sequence[Any], operands: list[Tensor], result: Any) -> list[_Launch] | None:
        """The launches that repeat a call of one of our operators on a CPU, if its plan can be cached."""
        if not operands[0].is_cpu or not (plan := plan_call(func, args, {})):
            return None
        if len(self._workspace) < plan.workspace_bytes:  # The operators run one at a time, so they can share it.
            self._workspace = self._workspace.new_empty(plan.workspace_bytes)
        tensors = [*operands, *_tensors(result), *[self._workspace] * bool(plan.workspace_bytes)]
        addresses = [tensor.data_ptr() for tensor in tensors]
        addresses += [addresses[buffer] + offset for buffer, offset in plan.interior_pointers]
        return [_Launch(run, select(addresses), tensors) for run, select in plan.launches]


class _ValueWatch(TorchFunctionMode):
    """Notices the ways of reading a tensor's values that never reach the dispatcher."""

    repeatable = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.repeatable &= func not in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
        return func(*args, **kwargs or {})


def _is_repeatable(func: Any, operands: list[Tensor]) -> bool:
    if func is torch.ops.aten.index.Tensor:  # Only a mask makes the result's shape depend on values.
        return all(index.dtype not in (torch.bool, torch.uint8) for index in operands[1:])
    return func is not torch.ops.aten.lift_fresh.default and _UNREPEATABLE_TAGS.isdisjoint(func.tags)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _refill(result: Any, run: Callable[[], Any]) -> None:
    if isinstance(result, Tensor):
        result.copy_(run())
    else:
        for old, new in zip(_tensors(result), _tensors(run()), strict=True):
            old.copy_(new)
