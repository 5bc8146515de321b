"""Prints the tables of what runs where, for docs/backends.md: `python tests/support_table.py`."""

import os
from unittest.mock import patch

from build_kernels import TARGETS
from support import CPU, H100

from infiniops.conformance import OPERATORS
from infiniops.conformance.schemes import linear_call
from infiniops.formats.schemes import FORMATS
from infiniops.runtime.discovery import installed_backends, load_backend
from infiniops.runtime.dispatch import survey

RUN_ON = (CPU, H100)
"""The hardware on which the tests have run."""
BACKENDS = {name: entry.load() for name, entry in installed_backends().items() if entry.dist.name == "infiniops"}


def status(backend, device):
    with patch.dict(os.environ, TRITON_INTERPRET="0"):
        if BACKENDS[backend].declines(device):
            return "no"
    return "**run**" if device in RUN_ON else "not run" if backend == "reference" else "builds, not run"


def support(backend, operator):
    """Say whether a backend has an operator. If it serves `linear` for only some schemes, name those."""
    device = next(each for each in RUN_ON if status(backend, each) != "no")
    if fused := {"add_rms_norm_linear": "on Hopper", "rotate_and_attend": "yes"}.get(operator):
        return fused if operator in load_backend(backend, device).implementations else "unfused"
    if operator != "linear":
        return "yes" if operator in load_backend(backend, device).implementations else "no"
    served = [f"`{scheme}`" for scheme in FORMATS if accepts(backend, linear_call(scheme)._replace(device=device))]
    return "yes" if len(served) == len(FORMATS) else ", ".join(served) or "no"


def accepts(backend, call):
    return backend in [candidate.backend for candidate in survey(call)[0]]


def table(heading, rows):
    lines = [[heading, *(f"`{name}`" for name in BACKENDS)], ["---"] * (len(BACKENDS) + 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables():
    hardware = {"CPU (x86-64)": CPU} | {f"{target} ({gpu.name})": gpu for target, gpu in TARGETS.items()}
    where = [[label, *(status(name, device) for name in BACKENDS)] for label, device in hardware.items()]
    what = [[f"`{operator}`", *(support(name, operator) for name in BACKENDS)] for operator in OPERATORS]
    return f"{table('hardware', where)}\n{table('operator', what)}"


if __name__ == "__main__":
    print(tables(), end="")
