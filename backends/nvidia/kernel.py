"""Launching a Triton kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton

from .cache import ours


class Kernel:
    """Decorates a `triton.jit` function that the host launches, as `kernel[grid](...)`."""

    def __init__(self, function: Any) -> None:
        self._function = function
        # Where two threads compile at once, Triton keeps one result and unloads the other, which a graph may hold.
        self._launched: set[object] = set()

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        token = ours.set(True)
        try:
            self._launched.add(self._function.run(*args, grid=grid, warmup=False, **settings))
        finally:
            ours.reset(token)


def start_driver() -> None:
    """Triton builds its link to the driver with the system's C compiler, and raises where there is none."""
    token = ours.set(True)
    try:
        triton.runtime.driver.active  # noqa: B018 (the first look builds it)
    finally:
        ours.reset(token)
