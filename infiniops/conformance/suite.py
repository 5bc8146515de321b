"""Running one case on one backend, and reporting a failure so that it can be rerun."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from ..device import DeviceLike, resolve_device
from ..runtime import catalog
from ..runtime.capture import capture
from ..runtime.dispatch import BackendError, choose, use_backend
from ..runtime.operator import describe_call
from ..utils.messages import unknown
from . import cases  # noqa: F401 (importing it registers the generators)
from .case import Case, Expected, LayoutError
from .draw import Draw
from .generator import GENERATORS
from .plan_check import PlanOnCopies

OPERATORS = tuple(sorted(catalog.OPERATORS))
SEEDS = range(200)
FAR_SEEDS = SEEDS[-8:]
"""These cases spread one operand's rows too far apart for 32-bit offsets. Each takes 4.5 GiB of a GPU's memory."""


class ConformanceError(AssertionError):
    """A backend gave a wrong result, or raised."""


def make_case(operator: str, seed: int, device: DeviceLike) -> Case:
    if operator not in OPERATORS:
        raise ValueError(unknown("operator", operator, OPERATORS))
    if operator not in GENERATORS:
        raise NotImplementedError(
            f"{operator} has no cases: it needs a `@case_generator` in infiniops.conformance.cases"
        )
    (draw_case, large), where = GENERATORS[operator], resolve_device(device)
    far = large[seed % len(large)] if seed in FAR_SEEDS else None
    # Only an operand with a few rows of narrow elements can be spread, so redraw until the case has one.
    draws = (Draw(f"{operator} {seed}{' again' * attempt}", where, far) for attempt in count())
    with torch.device("cpu"):
        return next(case for draw in draws for case in [draw_case(draw)] if draw.far is None)


def check_case(operator: str, seed: int, backend: str, device: DeviceLike) -> None:
    """Run a case eagerly and then, on a GPU, in a CUDA graph and from another call's plan, with the same bits.

    Raises `ConformanceError`, or `BackendError` if the backend declines the case.
    """

    def failure(description: str, fault: object) -> ConformanceError:
        return ConformanceError(
            f"{operator} on {backend}, seed {seed} ({description}): {fault}\n"
            f"rerun: infiniops check --backend {backend} --device {device} --operator {operator} --seed {seed}"
        )

    with use_backend(backend):
        try:
            case = make_case(operator, seed, device)
        except LayoutError as error:
            raise failure("its layout", error) from error
        try:
            fault = _rank_fault(case, backend) or next(_faults(case, copyable=seed not in FAR_SEEDS), None)
        except BackendError:
            raise
        except Exception as error:
            raise failure(case.description, f"raised {type(error).__name__}: {error}") from error
    if fault:
        raise failure(case.description, fault)


def _rank_fault(case: Case, backend: str) -> str | None:
    """Call the implementation's `rank`, which dispatch never does for a forced backend."""
    call = describe_call(case.run)
    rank = choose(call, backend).implementation.rank(call)
    return None if isinstance(rank, int | float) else f"its rank must be a number, got {rank!r}"


def _faults(case: Case, copyable: bool) -> Iterator[str]:
    results = [result.clone() for result in case.run()]
    for expected, result in zip(case.expected, results, strict=True):
        if fault := expected.fault(result):
            yield fault
    if not results[0].is_cuda or not results[0].numel():
        return
    reruns = {"a graph's replay": lambda: capture(case.run)()}
    if copyable:
        reruns["the result from another call's cached plan"] = lambda: _run_with_another_plan(case)
    for name, rerun in reruns.items():
        for expected, result, repeated in zip(case.expected, results, rerun(), strict=True):
            if fault := Expected(expected.name, result.dtype, result.cpu().double()).fault(repeated):
                yield f"{name} differs from the eager result: {fault}"


def _run_with_another_plan(case: Case) -> tuple[Tensor, ...]:
    with PlanOnCopies():
        return case.run()
