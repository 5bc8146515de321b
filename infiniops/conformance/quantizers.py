"""Cases for the two quantizers."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..nn import functional
from ..ops.checks import FP8
from ..ops.quantize import LARGEST_CODE, SMALLEST_SCALE
from .case import Case, Expected
from .draw import Draw


def quantize_int8(draw: Draw) -> Case:
    return _case(draw, torch.int8, lambda x, scale: functional.quantize_int8(x, scale)[:2])


def quantize_fp8(draw: Draw) -> Case:
    return _case(draw, FP8, functional.quantize_fp8)


def _case(draw: Draw, code: torch.dtype, operator: Callable[[Tensor, Tensor | None], tuple[Tensor, ...]]) -> Case:
    m, k = draw.size("M", (1, 2, 16, 64), (0, 3, 37, 300)), draw.size("K", (128, 576, 4096), (0, 1, 33, 3420, 9001))
    dtype, form = draw.dtype(), draw.pick("scale", "dynamic", "dynamic", "dynamic", "tensor", "rows", "ties")
    x, largest = draw.activations(dtype, m, k), LARGEST_CODE[code]
    given: Tensor | None
    if form == "ties":  # Quotients that are exact, and often halfway between two codes or past the last one.
        x, given = (draw.integers(-1000, 1000, m, k) / 8).to(dtype), torch.tensor(0.25)
    else:
        given = None if form == "dynamic" else draw.scales(4 / largest, *((m, 1) if form == "rows" else (1,)))
    lead = (m,) if form == "rows" else draw.pick("lead", (m,), (1, m))
    x = x.view(*lead, k)

    absmax = torch.cat([x.double().abs(), torch.zeros(*lead, 1)], dim=-1).amax(dim=-1, keepdim=True)
    scale = (absmax / largest).clamp(min=SMALLEST_SCALE) if given is None else given.double()
    steps = x.double() / scale
    if code == torch.int8:
        steps = steps.nan_to_num().clamp(-128, 127)
        nearest, half_step = steps.round(), torch.full_like(steps, 0.5)
    else:
        steps = steps.clamp(-largest, largest)
        nearest, half_step = steps.to(FP8).double(), 2 ** (steps.abs().log2().floor().clamp(min=-6) - 4)
    codes = Expected("q", code, nearest) if form == "ties" else Expected("q", code, steps, half_step * 1.001)
    x, placed = draw.place("x", x, chance=0.25), None if given is None else draw.place("scale", given)
    return draw.case(lambda: operator(x, placed), codes, Expected("scale", torch.float32, scale, 2.0**-22 * scale))
