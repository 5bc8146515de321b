"""The flags that choose cases, which `bench` and `tune` share."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ..bench.cases.selection import select_cases
from ..bench.cases.suite import load_suite
from ..bench.cases.workloads import Case, check_size

Flag = Sequence[str] | None
Names = Annotated[
    list[str] | None, typer.Option(metavar="NAME,...", help="Run only these. By default, all in the suite run.")
]
Sizes = Annotated[list[str] | None, typer.Option(metavar="SIZE,...", help="Use these sizes in place of the suite's.")]
Schemes = Annotated[
    list[str] | None, typer.Option(metavar="NAME,...", help="Use these schemes for the linear workload.")
]


def chosen_cases(suite: str, workloads: Flag, operators: Flag, **dimensions: Flag) -> list[Case]:
    sizes = {
        name: [check_size(name, int(text) if text.isdecimal() else text) for text in split(given)]
        for name, given in dimensions.items()
        if given
    }
    return select_cases(load_suite(suite), split(workloads), split(operators), sizes)


def split(values: Flag) -> list[str]:
    """Flatten a flag's values. It may be repeated, and each value may be a comma-separated list."""
    return [part.strip() for value in values or () for part in value.split(",")]
