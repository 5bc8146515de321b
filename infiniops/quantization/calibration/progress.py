"""The progress bar of a calibration."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

Report = Callable[[str, int, int | None], None]
"""Called with the name of a stage, the work done in it, and its work in all, if that is known."""


@contextmanager
def progress_bar() -> Iterator[Report]:
    """Show the current stage and its time left, if standard error is a terminal or a notebook."""
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    # A block may take longer than the 30 seconds over which the speed is usually averaged.
    with Progress(console=console, transient=True, disable=hidden, speed_estimate_period=math.inf) as bar:
        task = bar.add_task("", total=None)

        def report(stage: str, done: int, total: int | None) -> None:
            if stage != bar.tasks[0].description:
                bar.reset(task, description=stage)
            bar.update(task, completed=done, total=total)

        yield report
