"""Prints the tables of what runs where, for docs/backends.md: `python tests/support_table.py`."""

import os
from importlib import import_module
from unittest.mock import patch

from build_kernels import TARGETS
from support import CPU, H100

from infiniops.conformance import OPERATORS
from infiniops.runtime.discovery import installed_backends

RUN_ON = (CPU, H100)
"""The hardware on which the tests have run."""
BACKENDS = {name: entry.load() for name, entry in installed_backends().items() if entry.dist.name == "infiniops"}


def status(backend, device):
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        if BACKENDS[backend].declines(device):
            return "no"
    return "**run**" if device in RUN_ON else "not run" if backend == "reference" else "builds, not run"


def table(heading, rows):
    lines = [[heading, *(f"`{name}`" for name in BACKENDS)], ["---"] * (len(BACKENDS) + 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables():
    hardware = {"CPU (x86-64)": CPU} | {f"{target} ({gpu.name})": gpu for target, gpu in TARGETS.items()}
    where = [[label, *(status(name, device) for name in BACKENDS)] for label, device in hardware.items()]
    served = [import_module(backend.module).REGISTRY.implementations for backend in BACKENDS.values()]
    what = [[f"`{operator}`", *("yes" if operator in each else "no" for each in served)] for operator in OPERATORS]
    return f"{table('hardware', where)}\n{table('operator', what)}"


if __name__ == "__main__":
    print(tables(), end="")
