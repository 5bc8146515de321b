"""Graph capture: recording a function once and replaying it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .cuda_graph import CudaGraph
from .dispatch import forced_backend, use_backend

Result = TypeVar("Result")


class Graph(Generic[Result]):
    """A recorded function. What a call returns is overwritten by the next call."""

    def __init__(self, fn: Callable[..., Result], example_inputs: tuple[Any, ...]) -> None:
        # Holding `fn` keeps alive the weights that the recorded kernels point at.
        self._fn, self._backend = fn, forced_backend()
        with torch.inference_mode(False):  # Otherwise the graph could be called only in inference mode.
            self._inputs = [x.detach().clone() if isinstance(x, Tensor) else x for x in example_inputs]
        gpus = [x.device for x in self._inputs if isinstance(x, Tensor) and x.is_cuda]
        if gpus and any(isinstance(x, Tensor) and x.device != gpus[0] for x in self._inputs):
            raise ValueError(f"capture: every input tensor must be on {gpus[0]}, or a replay would not see it change")
        with torch.no_grad():
            self._outputs = fn(*self._inputs)
            if not any(isinstance(x, Tensor) for x in self._inputs):
                gpus = [x.device for x in _leaves(self._outputs) if isinstance(x, Tensor) and x.is_cuda]
            self._graph = CudaGraph(self._run, gpus[0]) if gpus else None

    def _run(self) -> None:
        self._outputs = self._fn(*self._inputs)

    def __call__(self, *inputs: Any) -> Result:
        self._check(inputs)
        with torch.no_grad():
            _copy(self._inputs, inputs)
            if self._graph is not None:
                self._graph.replay()
            else:
                with use_backend(self._backend) if self._backend else nullcontext(), torch.inference_mode():
                    _copy(_leaves(self._outputs), _leaves(self._fn(*self._inputs)))
        return self._outputs

    def _check(self, inputs: tuple[Any, ...]) -> None:
        if len(inputs) != len(self._inputs):
            raise TypeError(f"capture: the graph was recorded with {len(self._inputs)} inputs, got {len(inputs)}")
        for index, (recorded, given) in enumerate(zip(self._inputs, inputs, strict=True)):
            if _signature(recorded) != _signature(given):
                raise ValueError(
                    f"capture: input {index} was recorded as {_signature(recorded)}, got {_signature(given)}"
                )


def capture(fn: Callable[..., Result], *example_inputs: Any) -> Graph[Result]:
    """Warm `fn` up on copies of the inputs, then record it as a CUDA graph.

    The warm-up really runs, side effects included. A call of the graph copies its tensors into the recorded inputs and
    replays; other shapes, dtypes or devices raise, as do other values of a number or flag. On a device with no graphs,
    a call runs `fn`, and still returns the same output tensors each time.
    """
    for index, value in enumerate(example_inputs):
        if not isinstance(value, Tensor | int | float | str | None):
            raise TypeError(
                f"capture: input {index} is a {type(value).__name__}; pass tensors one by one, and close over the rest"
            )
    return Graph(fn, example_inputs)


def _copy(recorded: Sequence[Any], given: Sequence[Any]) -> None:
    """Copy each given tensor into its recorded one.

    A source may also be a target, as when outputs are fed back as inputs, so it is cloned before anything is written.
    """
    pairs = [(old, new) for old, new in zip(recorded, given, strict=True) if isinstance(old, Tensor) and old is not new]
    written = [old.untyped_storage() for old, _ in pairs]
    for old, new in [(old, new.clone() if new.untyped_storage() in written else new) for old, new in pairs]:
        old.copy_(new)


def _leaves(outputs: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves  # It is private, so importing `infiniops` must not need it.

    return tree_leaves(outputs)


def _signature(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}" if isinstance(value, Tensor) else repr(value)
