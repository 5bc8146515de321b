"""Interleaved timing: each contender's calls are captured in a CUDA graph, and its median replay is reported."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice, pairwise
from typing import NamedTuple, TypeVar

import torch

from ...device import DeviceLike, resolve_device

Name = TypeVar("Name")
Calls = Sequence[Callable[[], object]]

ROUNDS = 15
_GPU_REPLAY_US, _CPU_REPLAY_US = 1_000, 10_000


class Recording(NamedTuple):
    replay: Callable[[], object]
    """Repeats the calls, and returns the last one's result."""
    calls: int


def time_calls(
    calls: Mapping[Name, Calls], device: DeviceLike | None = None, *, rounds: int = ROUNDS
) -> dict[Name, float]:
    """The median microseconds of one call, for each name.

    A name's calls do the same work, usually on different copies of the operands: see `ColdCopies`.
    """
    device = resolve_device(device)
    return time_interleaved({name: record(each, device) for name, each in calls.items()}, device, rounds)


def record(calls: Calls, device: torch.device) -> Recording:
    """Warm the calls up, and repeat the list until one replay lasts long enough to time.

    If one pass would take four times that long, the list is cut short, because such slow calls are not memory-bound.
    """
    wanted = _GPU_REPLAY_US if device.type == "cuda" else _CPU_REPLAY_US
    estimate = _time_replays([_record(calls[:1], device)] * 2, device)[-1]
    passes = max(1, round(wanted / (estimate * len(calls))))
    count = min(passes * len(calls), max(1, int(4 * wanted / estimate)))
    return _record(list(islice(cycle(calls), count)), device)


def time_interleaved(
    recordings: Mapping[Name, Recording], device: torch.device, rounds: int = ROUNDS
) -> dict[Name, float]:
    """Replay each recording once a round. The order is shuffled, so none always runs at another's clock speed."""
    if rounds < 1:
        raise ValueError(f"rounds must be at least 1, got {rounds}")
    names, shuffler = list(recordings), random.Random(0)
    order = [name for _ in range(1 + rounds) for name in shuffler.sample(names, len(names))]
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for name, microseconds in zip(order, _time_replays([recordings[name] for name in order], device), strict=True):
        samples[name].append(microseconds)
    return {name: statistics.median(each[1:]) for name, each in samples.items()}  # The first round warms up.


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _record(calls: Calls, device: torch.device) -> Recording:
    if device.type != "cuda":
        return Recording(partial(_run, calls), len(calls))
    graph = torch.cuda.CUDAGraph()
    # The outer stream is named so that it comes back even if the capture fails.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        _run(list(dict.fromkeys(calls)))  # Kernels are built and tuned outside the capture.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
            result = _run(calls)

    def replay(operands_kept_alive: Calls = calls) -> object:
        graph.replay()
        return result

    return Recording(replay, len(calls))


def _run(calls: Calls) -> object:
    for call in calls[:-1]:
        call()
    return calls[-1]()


def _time_replays(recordings: Sequence[Recording], device: torch.device) -> list[float]:
    """Return the microseconds per call of each replay. All are queued at once, so a GPU never waits for the host."""
    if device.type == "cuda":
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + len(recordings))]
        with torch.cuda.device(device):
            events[0].record()
            for recording, event in zip(recordings, events[1:], strict=True):
                recording.replay()
                event.record()
        synchronize(device)
        spans = [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]
    else:
        marks = [time.perf_counter()]
        for recording in recordings:
            recording.replay()
            synchronize(device)
            marks.append(time.perf_counter())
        spans = [1e6 * (end - start) for start, end in pairwise(marks)]
    return [span / recording.calls for span, recording in zip(spans, recordings, strict=True)]
