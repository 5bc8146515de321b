"""The progress bar of a command that loads a model, and how such a command is stopped."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


class Stages:
    def __init__(self, model: str, quiet: bool = False) -> None:
        console = Console(stderr=True)
        self._bar = Progress(console=console, transient=True, disable=quiet or not console.is_terminal)
        self._task = self._bar.add_task(f"Loading {escape(model)}", total=None)
        if not quiet and not console.is_terminal:
            print(f"Loading {model}", file=sys.stderr)

    def __enter__(self) -> Self:
        import transformers

        transformers.logging.disable_progress_bar()
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()

    def quantizing(self, done: int, total: int) -> None:
        self._bar.update(self._task, description="Quantizing", completed=done, total=total)

    def begin(self, description: str) -> None:
        self._bar.reset(self._task, description=description, total=None)


@contextmanager
def termination_interrupts() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a command cleans up after `kill` or a job's time limit."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)
