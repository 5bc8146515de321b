"""Cases for the matrix products."""

import torch
from torch import Tensor

from ..nn import functional
from ..ops.checks import FP8
from ..ops.quantize import SMALLEST_SCALE
from ..planning import ceil_div
from ..w4_weight import W4Weight
from .case import OPERAND_ROUNDING, Case, Expected
from .draw import Draw

# The error allowed in a sum, as a share of the root of its terms' squares.
_FLOAT32_SUM = 2.0**-17
_FP8_SUM = 2.0**-8  # Tensor cores keep about 14 bits within one instruction's terms,
_FAST_FP8_SUM = 2.0**-5  # and with fast_accum over all of K.


def scaled_mm(draw: Draw) -> Case:
    m, n, k = _sizes(draw)
    code, dtype = draw.pick("code", torch.int8, FP8), draw.dtype()
    a, weight = (
        (draw.integers(-128, 127, rows, k) if code == torch.int8 else 70 * draw.normal(rows, k)).to(code)
        for rows in (m, n)
    )
    scale_a = _scale(draw, "scale_a", 0.01, (m,), (m, 1))
    scale_b = _scale(draw, "scale_b", 0.002, (n,), (1, n))
    bias, placed_bias = _bias(draw, n, dtype)
    fast = code == FP8 and draw.sometimes("fast_accum", 0.3)
    sum_error = _FAST_FP8_SUM if fast else _FP8_SUM if code == FP8 else _FLOAT32_SUM
    expected = _product(_scaled(a, scale_a), _scaled(weight, scale_b), bias, dtype, sum_error)
    a, b = draw.place("a", a), draw.place("weight", weight).T
    scales = draw.place("scale_a", scale_a), draw.place("scale_b", scale_b)

    def operator(out: Tensor | None) -> Tensor:
        return functional.scaled_mm(a, b, *scales, placed_bias, out_dtype=dtype, fast_accum=fast, out=out)

    return draw.case(draw.into(operator, expected), expected)


def linear_w8a8i8(draw: Draw) -> Case:
    m, n, k = _sizes(draw)
    dtype = draw.dtype()
    x, weight = draw.activations(dtype, m, k), draw.integers(-128, 127, n, k).to(torch.int8)
    weight_scale = _scale(draw, "weight_scale", 0.002, (n,), (n, 1))
    bias, placed_bias = _bias(draw, n, dtype)
    given = draw.scales(0.03, 1) if draw.sometimes("input_scale", 0.2) else None
    absmax = torch.cat([x.float().abs(), torch.zeros(m, 1)], dim=1).amax(dim=1, keepdim=True)
    scale = (absmax / 127).clamp(min=SMALLEST_SCALE) if given is None else given
    codes = (x.float() / scale).round().nan_to_num().clamp(-128, 127)
    lead = _leading_sizes(draw, m)
    expected = _product(_scaled(codes, scale).view(*lead, k), _scaled(weight, weight_scale), bias, dtype, _FLOAT32_SUM)
    operands = draw.place("x", x.view(*lead, k)), draw.place("weight", weight), draw.place("scale", weight_scale)
    input_scale = None if given is None else given.to(draw.device)

    def operator(out: Tensor | None) -> Tensor:
        return functional.linear_w8a8i8(*operands, placed_bias, out, input_scale=input_scale)

    return draw.case(draw.into(operator, expected), expected)


def linear_w4(draw: Draw) -> Case:
    m, n, k = _sizes(draw)
    dtype, group_size = draw.dtype(), draw.size("group_size", (128, 128, 64, 32), (-1, 16, 48, 96, 256, 384, 2048))
    group_of = torch.zeros(k, dtype=torch.int64) if group_size == -1 else torch.arange(k) // group_size
    groups = 1 if group_size == -1 else ceil_div(k, group_size)
    codes, scales = draw.integers(0, 15, n, k), draw.scales(0.02, n, groups).to(dtype)
    zeros = None if draw.sometimes("no_zeros", 0.25) else draw.integers(0, 15, n, groups)
    exact_weight = (codes - (8 if zeros is None else zeros[:, group_of])) * scales.double()[:, group_of]
    x = draw.activations(dtype, m, k).view(*_leading_sizes(draw, m), k)
    bias, placed_bias = _bias(draw, n, dtype)
    expected = _product(x.double(), exact_weight, bias, dtype, 3 * OPERAND_ROUNDING[dtype])
    weight = W4Weight.from_codes(codes, scales, zeros, group_size=group_size).to(draw.device)
    x, weight = draw.place("x", x), weight.prepack() if draw.sometimes("prepacked", 0.6) else weight
    return draw.case(draw.into(lambda out: functional.linear_w4(x, weight, placed_bias, out), expected), expected)


def _sizes(draw: Draw) -> tuple[int, int, int]:
    return (
        draw.size("M", (1, 1, 2, 4, 8, 16, 32, 64, 256), (0, 3, 7, 13, 17, 33, 100, 130, 300)),
        draw.size("N", (16, 64, 192, 576), (0, 1, 7, 17, 100, 257, 1001)),
        draw.size("K", (64, 128, 576, 1536, 4096), (0, 1, 15, 33, 100, 250, 1031, 3420)),
    )


def _leading_sizes(draw: Draw, m: int) -> tuple[int, ...]:
    return draw.pick("lead", (m,), (m,), (1, m), () if m == 1 else (m, 1))


def _scale(draw: Draw, name: str, typical: float, *shapes: tuple[int, ...]) -> Tensor:
    scale = draw.scales(typical, *draw.pick(name, *shapes, *shapes, (), (1,)))
    if draw.sometimes(f"{name}_converted", 0.15):
        return scale.to(draw.pick("to", torch.float16, torch.bfloat16, torch.float64))
    return scale


def _bias(draw: Draw, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The exact bias, and the operator's argument."""
    if not draw.sometimes("bias", 0.5):
        return torch.zeros(n, dtype=torch.float64), None
    bias = (3 * draw.normal(n)).to(torch.float32 if draw.sometimes("float32_bias", 0.2) else dtype)
    return bias.double(), draw.place("bias", bias)


def _scaled(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.double() * scale.double().reshape(-1, 1)


def _product(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, sum_error: float) -> Expected:
    sums, terms = x @ weight.T, (x.square() @ weight.square().T).sqrt()
    return Expected.rounded(dtype, sums + bias, sum_error * terms + 2.0**-22 * (sums.abs() + bias.abs()))
