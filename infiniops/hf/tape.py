"""What a CUDA graph does for a decoding step, on a CPU: its operators run again without the Python around them.

That Python (modules, checks, views) is otherwise over half of a small model's step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..ops.operator import bind_call


class Tape:
    """One run of `fn`, to be repeated in the same memory: every tensor of the run is kept, so views stay valid."""

    def __init__(self, fn: Callable[[], Tensor]) -> None:
        with _Recorder() as recorder, _ValueWatch() as watch:
            self._output = fn()
        self._steps = recorder.steps
        self.repeatable = recorder.repeatable and watch.repeatable
        """False if values passed between tensors and Python, as in some mixtures of experts: no recording sees that."""

    def __call__(self) -> Tensor:
        for step in self._steps:
            step()
        return self._output


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self.repeatable = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # Whole, a composite operator could hide a look at the values, and its parts are cheaper to call.
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        run = partial(func, *args, **kwargs or {})
        result, operands = run(), _tensors((args, kwargs))
        self.repeatable &= _is_repeatable(func, operands)
        storages = [operand.untyped_storage() for operand in operands]
        if launch := bind_call(func, args, tuple(_tensors(result))):
            self.steps.append(launch)
        elif func._schema.is_mutable:
            self.steps.append(run)
        elif not all(tensor.untyped_storage() in storages for tensor in _tensors(result)):
            self.steps.append(partial(_refill, result, run))
        return result


class _ValueWatch(TorchFunctionMode):
    """For the ways to read a tensor that never reach the dispatcher."""

    repeatable = True

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.repeatable &= func not in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
        return func(*args, **kwargs or {})


def _is_repeatable(func: Any, operands: list[Tensor]) -> bool:
    if func is torch.ops.aten.index.Tensor:  # Only a mask makes the result's shape depend on values.
        return all(index.dtype not in (torch.bool, torch.uint8) for index in operands[1:])
    obstacles = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
    return func is not torch.ops.aten.lift_fresh.default and not any(tag in func.tags for tag in obstacles)


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _refill(result: Any, run: Callable[[], Any]) -> None:
    if isinstance(result, Tensor):
        result.copy_(run())
    else:
        for old, new in zip(_tensors(result), _tensors(run()), strict=True):
            old.copy_(new)
