"""The base of the classes in which backends receive an operator's arguments."""

from collections.abc import Callable
from typing import Self

from torch import Tensor

from ..backend import NO_OPTIONS, Problem


class Operands:
    """An operator's checked arguments, as backends receive them: a dataclass in the order of the schema."""

    def describe(self) -> tuple[Tensor, Problem, str]:
        """The first operand, whose first dimension is the batch; then a `Call`'s problem and layout."""
        raise NotImplementedError

    def options(self) -> frozenset[str]:
        """The options that this call uses."""
        return NO_OPTIONS

    def allocate(self) -> tuple[Tensor, ...]:
        """Make the outputs, which are contiguous."""
        return ()

    def check_indices(self) -> None:
        """Raise for an index out of range. Called on the CPU alone, where looking stalls nothing."""

    def unpacked(self) -> Self:
        """The same operands with a plain copy of the weight."""
        return self

    def without_kernels(self) -> Callable[[], None] | None:
        """For operands that no backend is asked to take, the call in plain PyTorch."""
        return None


class FusedOperands(Operands):
    """The operands of an operator that is defined as a sequence of others. No backend has to implement it."""

    def run_unfused(self) -> tuple[Tensor, ...]:
        """Call those operators, and return the outputs. This serves every call that no backend accepts."""
        raise NotImplementedError
