"""How a backend shows its launches to `ops/shortcut.py`, which repeats them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

Places = Sequence[tuple[int, int]]
"""Pairs of a place among a launch's integers, and the place among a call's addresses of what belongs there."""


class Launch(NamedTuple):
    integers: Sequence[int]
    """Its arguments, with every address that it uses."""
    repeat: Callable[[Places, list[int]], None]
    """Launches again on the current stream, with other addresses."""


steps: ContextVar[list[Launch | Tensor] | None] = ContextVar("steps", default=None)
"""While this holds a list, a call's launches and the tensors between them are added to it."""


def show(*shown: Launch | Tensor) -> None:
    """A backend that wants shortcuts shows each launch, and before it any new tensor that only launches touch."""
    if (listed := steps.get()) is not None:
        listed += shown


@contextmanager
def the_long_way() -> Iterator[list[Launch | Tensor]]:
    """Calls take no shortcut meanwhile, and their steps are listed."""
    token = steps.set(listed := list[Launch | Tensor]())
    try:
        yield listed
    finally:
        steps.reset(token)
