"""How a backend shows its launches to `ops/shortcut.py`, which repeats them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Launch(NamedTuple):
    integers: Sequence[int]
    """Its arguments, addresses among them."""
    repeat: Callable[[list[tuple[int, int]]], None] | None
    """Launches again on the current stream, with some integers changed: (place, value). None if it cannot."""


launches: ContextVar[list[Launch] | None] = ContextVar("launches", default=None)
"""While this holds a list, a backend that wants shortcuts adds all of its launches to it."""


@contextmanager
def the_long_way() -> Iterator[list[Launch]]:
    """Calls take no shortcut meanwhile, and their launches are listed."""
    token = launches.set(listed := list[Launch]())
    try:
        yield listed
    finally:
        launches.reset(token)
