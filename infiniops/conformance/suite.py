"""Running one case on one backend, and reporting a failure so that it can be rerun."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch

from ..device import DeviceLike, resolve_device
from ..runtime.capture import capture
from ..runtime.dispatch import BackendError, choose, use_backend
from ..runtime.operator import describe_call
from ..utils.messages import unknown
from . import attention, fused, products, quantizers
from .case import Case, Expected, LayoutError
from .draw import Draw


class _Cases(NamedTuple):
    make: Callable[[Draw], Case]
    large: tuple[str, ...]
    """The operands that grow past 2^31 elements in real use, by the names that `make` places them under."""


_CASES = {
    cases.make.__name__: cases
    for cases in (
        _Cases(quantizers.quantize_int8, ("x",)),
        _Cases(quantizers.quantize_fp8, ("x",)),
        _Cases(products.scaled_mm, ("a", "weight")),
        _Cases(products.grouped_scaled_mm, ("a", "weights")),
        _Cases(products.linear_w8a8i8, ("x", "weight")),
        _Cases(products.linear_fp8, ("x", "weight")),
        _Cases(products.linear_w4, ("x",)),
        _Cases(attention.attention_decode, ("key_cache", "value_cache", "query")),
        _Cases(attention.write_kv_cache, ("key_cache", "value_cache", "key", "value")),
        _Cases(fused.add_rms_norm, ("residual", "addend")),
        _Cases(fused.silu_mul, ("gate", "up")),
        _Cases(fused.rotate_and_cache, ("key_cache", "value_cache", "query", "key")),
    )
}
OPERATORS = tuple(_CASES)
SEEDS = range(200)
FAR_SEEDS = SEEDS[-8:]
"""In these, the rows of one operand lie too far apart for 32-bit offsets. Each takes 4.5 GiB of a GPU's memory."""


class ConformanceError(AssertionError):
    """A backend gave a wrong result, or raised."""


def make_case(operator: str, seed: int, device: DeviceLike) -> Case:
    if operator not in _CASES:
        raise ValueError(unknown("operator", operator, OPERATORS))
    (make, large), where = _CASES[operator], resolve_device(device)
    far = large[seed % len(large)] if seed in FAR_SEEDS else None
    # Only an operand with a few rows of narrow elements can be spread, so a far case is drawn until it has one.
    draws = (Draw(f"{operator} {seed}{' again' * attempt}", where, far) for attempt in count())
    with torch.device("cpu"):
        return next(case for draw in draws for case in [make(draw)] if draw.far is None)


def check_case(operator: str, seed: int, backend: str, device: DeviceLike) -> None:
    """Run a case eagerly, then under a graph, which must give the same bits.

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
            fault = _rank_fault(case, backend) or next(_faults(case), None)
        except BackendError:
            raise
        except Exception as error:
            raise failure(case.description, f"raised {type(error).__name__}: {error}") from error
    if fault:
        raise failure(case.description, fault)


def _rank_fault(case: Case, backend: str) -> str | None:
    """Dispatch never asks a forced backend for its rank."""
    call = describe_call(case.run)
    rank = choose(call, backend).implementation.rank(call)
    return None if isinstance(rank, int | float) else f"its rank must be a number, got {rank!r}"


def _faults(case: Case) -> Iterator[str]:
    results = [result.clone() for result in case.run()]
    for expected, result in zip(case.expected, results, strict=True):
        if fault := expected.fault(result):
            yield fault
    if results[0].is_cuda and results[0].numel():
        for expected, result, replayed in zip(case.expected, results, capture(case.run)(), strict=True):
            if fault := Expected(expected.name, result.dtype, result.cpu().double()).fault(replayed):
                yield f"a graph's replay differs from the eager result: {fault}"
