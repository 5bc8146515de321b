"""A problem holds a workload's operands, and an entry is one contender's call on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backend import Call
from ...runtime.operator import describe_call


class Entry(NamedTuple):
    """One contender's way to solve one problem. Only `function(*operands)` is timed."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    """The large operands, which are copied to keep the cache cold. `function` closes over the rest."""
    read: Callable[[Any], Tensor] = lambda result: result
    """Converts the result to the form of the problem's reference."""
    note: str = ""
    bytes_read: int | None = None
    """How much one call reads, if that is not all of `operands`. It then takes more copies to keep the cache cold."""


class Problem(ABC):
    """Seeded operands of one shape, with the FLOPs and bytes that the operator needs for them."""

    flops: int = 0
    nbytes: int
    """The least memory traffic: each input is read once, and the result is written once."""
    tolerance: float = 0.01
    """A result with a larger relative error is wrong. Rounding to bfloat16 alone gives 0.0017."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    @abstractmethod
    def entry(self) -> Entry:
        """The call of the public function, with any weight packed for the backend in use."""

    @abstractmethod
    def reference(self) -> Tensor:
        """The result in float32, from the same quantized operands."""

    def describe(self, entry: Entry) -> Call:
        """The call of the workload's operator that an `entry()` makes."""
        return describe_call(partial(entry.function, *entry.operands))

    def _normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self.device, generator=self._generator).int()


def relative_error(result: Tensor, reference: Tensor) -> float:
    """The relative L2 error, which a problem's `tolerance` bounds."""
    return float((result.float() - reference).norm() / reference.norm())
