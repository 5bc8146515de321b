"""Running one case on one backend, and reporting a failure so that it can be rerun."""

from collections.abc import Callable, Iterator

import torch

from ..device import DeviceLike, resolve_device
from ..dispatch import BackendError, use_backend
from ..graph import capture
from ..spelling import unknown
from . import attention, fused, products, quantizers
from .case import Case, Expected
from .draw import Draw

_MAKERS: dict[str, Callable[[Draw], Case]] = {
    maker.__name__: maker
    for maker in (
        quantizers.quantize_int8,
        quantizers.quantize_fp8,
        products.scaled_mm,
        products.grouped_scaled_mm,
        products.linear_w8a8i8,
        products.linear_fp8,
        products.linear_w4,
        attention.attention_decode,
        attention.write_kv_cache,
        fused.add_rms_norm,
        fused.silu_mul,
        fused.rotate_and_cache,
    )
}
OPERATORS = tuple(_MAKERS)
SEEDS = range(200)


class ConformanceError(AssertionError):
    """A backend gave a wrong result, or raised."""


def make_case(operator: str, seed: int, device: DeviceLike) -> Case:
    if operator not in _MAKERS:
        raise ValueError(unknown("operator", operator, OPERATORS))
    draw = Draw(f"{operator} {seed}", resolve_device(device))
    with torch.device("cpu"):
        return _MAKERS[operator](draw)


def check_case(operator: str, seed: int, backend: str, device: DeviceLike) -> None:
    """Run a case eagerly, then under a graph, which must give the same bits.

    Raises `ConformanceError`, or `BackendError` if the backend declines the case.
    """
    with use_backend(backend):
        case = make_case(operator, seed, device)

        def failure(fault: str) -> ConformanceError:
            return ConformanceError(
                f"{operator} on {backend}, seed {seed} ({case.description}): {fault}\n"
                f"rerun: infiniops check --backend {backend} --device {device} --operator {operator} --seed {seed}"
            )

        try:
            fault = next(_faults(case), None)
        except BackendError:
            raise
        except Exception as error:
            raise failure(f"raised {type(error).__name__}: {error}") from error
    if fault:
        raise failure(fault)


def _faults(case: Case) -> Iterator[str]:
    results = [result.clone() for result in case.run()]
    for expected, result in zip(case.expected, results, strict=True):
        if fault := expected.fault(result):
            yield fault
    if results[0].is_cuda and results[0].numel():
        for expected, result, replayed in zip(case.expected, results, capture(case.run)(), strict=True):
            if fault := Expected(expected.name, result.dtype, result.cpu().double()).fault(replayed):
                yield f"a graph's replay differs from the eager result: {fault}"
