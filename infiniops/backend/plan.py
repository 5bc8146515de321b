"""How a backend shows its launches to `ops/shortcut.py`, which repeats them.

It shows every launch. PyTorch may only prepare new tensors for them: it never writes to a shown one or to a result.
"""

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


Step = Launch | Tensor | None
"""A launch; before it, a new tensor that only launches touch; or None, for work that cannot be repeated."""

steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)
"""While this holds a list, a call's steps are added to it."""


def show(*shown: Step) -> None:
    if (listed := steps.get()) is not None:
        listed += shown


@contextmanager
def the_long_way() -> Iterator[list[Step]]:
    """Calls take no shortcut meanwhile, and their steps are listed."""
    token = steps.set(listed := list[Step]())
    try:
        yield listed
    finally:
        steps.reset(token)
