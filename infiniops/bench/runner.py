"""Running one case: each contender is prepared and checked alone, then all are timed together."""

from collections.abc import Sequence
from textwrap import shorten
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.dispatch import BackendError
from .cases.workloads import Case
from .contenders import Contender, Role
from .measure.cold_copies import ColdCopies
from .measure.floor import Floor
from .measure.timing import ROUNDS, Recording, record, synchronize, time_interleaved
from .problems.problem import Entry, Problem, relative_error
from .results.row import Row, Status

_LONGEST_REASON = 300
_ROUNDS_TO_CHOOSE = 5


class _Ready(NamedTuple):
    recording: Recording
    error: float
    note: str


def run_case(
    case: Case, contenders: Sequence[Contender], device: torch.device, floor: Floor, rounds: int = ROUNDS
) -> list[Row]:
    """Return a row for each contender, in their order."""
    reasons = {each.name: each.declines(case.workload, device) for each in contenders}
    rows = {name: Row(case, name, Status.SKIPPED, _one_line(reason)) for name, reason in reasons.items() if reason}
    if runnable := [each for each in contenders if each.name not in rows]:
        try:
            with torch.accelerator.device_index(device.index):  # Peers launch on the current GPU.
                rows |= _measure(case, runnable, device, floor, rounds)
        except torch.OutOfMemoryError as error:
            rows |= {each.name: _unfinished(case, each.name, error) for each in runnable}
    return [rows[each.name] for each in contenders]


def _measure(
    case: Case, runnable: Sequence[Contender], device: torch.device, floor: Floor, rounds: int
) -> dict[str, Row]:
    problem, copies = case.make(device), ColdCopies()
    reference = problem.reference()
    ready: dict[str, _Ready] = {}
    rows: dict[str, Row] = {}
    for contender in runnable:
        try:
            ready[contender.name] = _prepare(contender, problem, reference, copies)
        except Exception as error:  # A peer may raise anything, and the others go on.
            rows[contender.name] = _unfinished(case, contender.name, error)
            _check_device_survived(rows[contender.name], device)

    times = time_interleaved({name: each.recording for name, each in ready.items()}, device, rounds)
    right = {name for name, each in ready.items() if each.error <= problem.tolerance}  # A NaN error fails too.
    peers = [each.name for each in runnable if each.role is Role.PEER and each.name in right]
    best = min(peers, key=times.__getitem__, default=None)
    for name, us in times.items():
        ranked = name in right
        rows[name] = Row(
            case,
            name,
            Status.OK if ranked else Status.WRONG,
            ready[name].note,
            us=us,
            tflops=problem.flops / us / 1e6 if problem.flops else None,
            gb_per_s=problem.nbytes / us / 1e3,
            floor_share=floor.microseconds(problem.nbytes) / us,
            peer_ratio=times[best] / us if best and ranked else None,
            best_peer=best if ranked else None,
            error=ready[name].error,
        )
    return rows


def _prepare(contender: Contender, problem: Problem, reference: Tensor, copies: ColdCopies) -> _Ready:
    """Choose the contender's fastest right form. It is timed again later, so that a lucky replay does not count."""
    entered = contender.enter(problem)
    if isinstance(entered, Entry):
        return _record(entered, problem, reference, copies)
    forms: list[_Ready] = []
    failures: list[Exception] = []
    for entry in entered:
        try:
            forms.append(_record(entry, problem, reference, copies))
        except Exception as error:  # A form may not serve every shape.
            failures.append(error)
    if not forms:
        raise failures[0]
    forms = [each for each in forms if each.error <= problem.tolerance] or forms
    times = time_interleaved(dict(enumerate(each.recording for each in forms)), problem.device, _ROUNDS_TO_CHOOSE)
    best = forms[min(times, key=times.__getitem__)]
    if failures:
        return best._replace(note=_one_line(f"{best.note} ({len(failures)} of its forms failed: {failures[0]!r})"))
    return best


def _record(entry: Entry, problem: Problem, reference: Tensor, copies: ColdCopies) -> _Ready:
    """Record an entry's calls, and take its error from the same recording that will be timed."""
    recording = record(copies.calls(entry.function, entry.operands, entry.bytes_read), problem.device)
    result = entry.read(recording.replay())
    if result.shape != reference.shape:
        raise ValueError(f"the result has the shape {list(result.shape)}, not {list(reference.shape)}")
    return _Ready(recording, relative_error(result, reference), entry.note)


def _unfinished(case: Case, contender: str, error: Exception) -> Row:
    if isinstance(error, BackendError | NotImplementedError):
        return Row(case, contender, Status.SKIPPED, _one_line(str(error) or "not implemented"))
    return Row(case, contender, Status.FAILED, _one_line(f"{type(error).__name__}: {error}"))


def _check_device_survived(row: Row, device: torch.device) -> None:
    """After an illegal access, CUDA refuses every later call in the process."""
    try:
        synchronize(device)
    except RuntimeError:
        where = f"{row.case.workload} {row.case.label}"
        raise RuntimeError(f"{row.contender} left {device} unusable on {where}; run without it ({row.note})") from None


def _one_line(text: str) -> str:
    return shorten(text, _LONGEST_REASON, placeholder=" ...")
