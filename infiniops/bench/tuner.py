"""Timing the candidate tilings of a case against each other."""

from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import torch

from ..backend.tuning import Table, trial
from .cases.workloads import Case
from .measure.cold_copies import ColdCopies
from .measure.timing import time_calls
from .problems.problem import relative_error

LEAST_GAIN = 1.02
"""A table entry must beat the heuristic by this factor, which keeps noise out of the tables and the tables small."""


class Finding(NamedTuple):
    kernel: str
    key: str
    rule_us: float
    best_us: float
    best: dict[str, int]

    def enter(self, table: Table) -> None:
        entries = table.setdefault(self.kernel, {})
        if self.rule_us >= LEAST_GAIN * self.best_us:
            entries[self.key] = self.best
        else:
            entries.pop(self.key, None)


def tune_case(case: Case, device: torch.device, done: Container[tuple[str, str]]) -> Finding | None:
    """Find the fastest tiling. Return None if the case's kernel has only one, or if the kernel and key are `done`."""
    problem = case.make(device)
    entry, reference = problem.entry(), problem.reference()
    with trial(0) as found:
        entry.function(*entry.operands)
    if len(found.candidates) < 2 or (found.kernel, found.key) in done:
        return None

    def check(index: int) -> None:
        result = entry.read(_with_candidate(index, entry.function, *entry.operands))
        error = relative_error(result, reference)
        if not error <= problem.tolerance:
            raise RuntimeError(f"{found.kernel} is off by {error:.3g} on {found.key} with {found.candidates[index]}")

    indices, copies = range(len(found.candidates)), ColdCopies()
    with ThreadPoolExecutor() as pool:  # A first call builds the kernel, which takes far longer than timing it.
        for checked in [pool.submit(copy_context().run, check, index) for index in indices]:
            checked.result()

    def time_candidates(chosen: list[int]) -> dict[int, float]:
        calls = {
            i: copies.calls(partial(_with_candidate, i, entry.function), entry.operands, entry.bytes_read)
            for i in chosen
        }
        return time_calls(calls, device)

    # The fastest of many timings is partly luck, so the winner is timed again beside the heuristic's choice.
    times = time_candidates(list(indices))
    winner = min(times, key=times.__getitem__)
    final = time_candidates([0, winner]) if winner else times
    return Finding(found.kernel, found.key, final[0], final[winner], found.candidates[winner]._asdict())


def _with_candidate(index: int, function: Callable[..., Any], *operands: Any) -> Any:
    with trial(index):
        return function(*operands)
