"""Cases for the activation quantizers, `quantize_int8` and `quantize_fp8`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats.block_scales import BLOCK, count_blocks, spread
from ...formats.casts import LARGEST_CODE, SMALLEST_SCALE
from ...nn import functional
from ...utils.checks import FP8
from ..case import Case, Expected
from ..draw import Draw
from ..generator import case_generator


@case_generator(large=("x",))
def quantize_int8(draw: Draw) -> Case:
    if draw.sometimes("asymmetric", 0.3):
        return _asymmetric_case(draw)
    return _case(draw, torch.int8, lambda x, scale: functional.quantize_int8(x, scale)[:2], blocked=False)


@case_generator(large=("x",))
def quantize_fp8(draw: Draw) -> Case:
    blocked = draw.sometimes("blocks", 0.3)
    return _case(draw, FP8, partial(functional.quantize_fp8, block=BLOCK if blocked else None), blocked)


def absmax(x: Tensor, blocked: bool) -> Tensor:
    """The largest magnitude in each row, as [..., 1], or in each of the row's blocks."""
    if not blocked:
        return pad(x.abs(), (0, 1)).amax(dim=-1, keepdim=True)
    *lead, k = x.shape
    return pad(x.abs(), (0, -k % BLOCK)).view(*lead, count_blocks(k), BLOCK).amax(dim=-1)


def _sizes(draw: Draw) -> tuple[int, int]:
    return draw.size("M", (1, 2, 16, 64), (0, 3, 37, 300)), draw.size("K", (128, 576, 4096), (0, 1, 33, 3420, 9001))


def _asymmetric_case(draw: Draw) -> Case:
    """A zero point halfway between two codes may round either way, so the case checks `q - zero_point`."""
    (m, k), dtype = _sizes(draw), draw.dtype()
    x = (draw.scales(1, m, 1) * (draw.normal(m, k) + 3 * draw.normal(m, 1))).to(dtype)
    low, high = pad(x.double(), (0, 1)).aminmax(dim=1, keepdim=True)
    scale, placed = ((high - low) / 255).clamp(min=SMALLEST_SCALE), draw.place("x", x, chance=0.25)

    def run() -> tuple[Tensor, ...]:
        q, found_scale, zero_point = functional.quantize_int8(placed, symmetric=False)
        assert q.dtype == torch.int8 and zero_point is not None
        return q - zero_point, found_scale, zero_point

    return draw.case(
        run,
        Expected("(q - zero_point)", torch.int32, x / scale, 0.501),
        Expected("scale", torch.float32, scale, 2.0**-22 * scale),
        Expected("zero_point", torch.int32, -128 - low / scale, 0.501),
    )


def _case(draw: Draw, code: torch.dtype, operator: Callable[..., tuple[Tensor, ...]], blocked: bool) -> Case:
    m, k = _sizes(draw)
    dtype, form = draw.dtype(), draw.pick("scale", "dynamic", "dynamic", "dynamic", "tensor", "rows", "ties")
    x, largest = draw.activations(dtype, m, k), LARGEST_CODE[code]
    given: Tensor | None
    if form == "ties":  # The quotients are exact, and often halfway between two codes or past the last one.
        x, given = (draw.integers(-1000, 1000, m, k) / 8).to(dtype), torch.tensor(0.25)
    else:
        given = (
            None
            if form == "dynamic"
            else draw.scales(4 / largest, *((m, count_blocks(k) if blocked else 1) if form == "rows" else (1,)))
        )
    lead = (m,) if form == "rows" else draw.pick("lead", (m,), (1, m))
    x = x.view(*lead, k)

    scale = (absmax(x.double(), blocked) / largest).clamp(min=SMALLEST_SCALE) if given is None else given.double()
    steps = x.double() / (spread(scale, k) if blocked and scale.numel() != 1 else scale)
    if code == torch.int8:
        steps = steps.nan_to_num().clamp(-128, 127)
        nearest, half_step = steps.round(), torch.full_like(steps, 0.5)
    else:
        steps = steps.clamp(-largest, largest)
        nearest, half_step = steps.to(FP8).double(), 2 ** (steps.abs().log2().floor().clamp(min=-6) - 4)
    codes = Expected("q", code, nearest) if form == "ties" else Expected("q", code, steps, half_step * 1.001)
    x, placed = draw.place("x", x, chance=0.25), None if given is None else draw.place("scale", given)
    return draw.case(lambda: operator(x, placed), codes, Expected("scale", torch.float32, scale, 2.0**-22 * scale))
