"""Cases for the GEMMs: `scaled_mm`, its grouped form, and the linear operators."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ...backend import QuantizedWeight
from ...formats.block_scales import count_blocks, spread
from ...formats.casts import LARGEST_CODE, SMALLEST_SCALE
from ...formats.fp4 import NVFP4Weight
from ...formats.integer import IntegerWeight
from ...formats.schemes import FORMATS, QUANTIZED_ACTIVATIONS
from ...formats.w4 import W4Weight
from ...nn import functional
from ...utils.arithmetic import ceil_div
from ...utils.checks import FP8, INDICES
from ..case import OPERAND_ROUNDING, Case, Expected, LayoutError
from ..draw import Draw
from ..generator import case_generator
from .quantize import absmax

Weight = TypeVar("Weight", bound=QuantizedWeight)

# The error allowed in a sum, as a fraction of the L2 norm of its terms.
_FLOAT32_SUM = 2.0**-17
_FP8_SUM = 2.0**-8  # Tensor cores accumulate the terms of one instruction in about 14 bits.
_FAST_FP8_SUM = 2.0**-5  # With fast_accum they keep that precision over all of K.


@case_generator(large=("a", "weight"))
def scaled_mm(draw: Draw) -> Case:
    m, n, k = _sizes(draw)
    code, dtype = draw.pick("code", torch.int8, FP8), draw.dtype()
    a, weight = _codes(draw, code, m, k), _codes(draw, code, n, k)
    zero_point = None
    if code == torch.int8 and draw.sometimes("zero_point", 0.3):
        zero_point = draw.integers(-128, 127, *draw.pick("shape", (m,), (m, 1), (1,))).int()
    exact_a = a.double() - (0 if zero_point is None else zero_point.reshape(-1, 1))
    if code == FP8 and draw.sometimes("blocks", 0.3):
        scale_a, scale_b = draw.scales(0.01, m, count_blocks(k)), draw.scales(0.002, count_blocks(k), count_blocks(n))
        exact = exact_a * spread(scale_a, k), weight.double() * spread(scale_b.T, n, k)
    else:
        scale_a, scale_b = _scale(draw, "scale_a", 0.01, (m,), (m, 1)), _scale(draw, "scale_b", 0.002, (n,), (1, n))
        exact = _scaled(exact_a, scale_a), _scaled(weight, scale_b)
    bias, placed_bias = _bias(draw, n, dtype)
    fast, sum_error = _accumulation(draw, code)
    expected = expected_gemm(*exact, bias, dtype, sum_error)
    a, b = draw.place("a", a), draw.place("weight", weight).T
    operands = a, b, draw.place("scale_a", scale_a), draw.place("scale_b", scale_b), placed_bias
    zero_point = None if zero_point is None else draw.place("zero_point", zero_point)

    def operator(out: Tensor | None) -> Tensor:
        return functional.scaled_mm(*operands, zero_point_a=zero_point, out_dtype=dtype, fast_accum=fast, out=out)

    return draw.case(draw.into(operator, expected), expected)


@case_generator(large=("a", "weights"))
def grouped_scaled_mm(draw: Draw) -> Case:
    groups, mean = draw.size("G", (4, 8), (0, 1, 3, 33)), draw.pick("mean_rows", 1, 5, 20, 90)
    n, k = draw.size("N", (64, 192), (0, 1, 17, 257)), draw.size("K", (128, 576), (0, 1, 33, 250, 1031))
    sizes = draw.integers(-mean // 2, 2 * mean, groups).clamp(min=0)
    m = draw.note("M", int(sizes.sum()) + draw.pick("spare_rows", 0, 0, 1, 70))
    code, dtype = draw.pick("code", torch.int8, FP8, FP8), draw.dtype()
    a, weights = _codes(draw, code, m, k), _codes(draw, code, groups, n, k)
    if code == FP8 and draw.sometimes("blocks", 0.4):
        scale_a = draw.scales(0.01, m, count_blocks(k))
        scale_b = draw.scales(0.002, groups, count_blocks(k), count_blocks(n))
        exact_a, exact_weights = a.double() * spread(scale_a, k), weights.double() * spread(scale_b.mT, n, k)
    else:
        scale_a, scale_b = draw.scales(0.01, *draw.pick("scale_a", (m,), (m, 1))), draw.scales(0.002, groups, n)
        exact_a, exact_weights = _scaled(a, scale_a), weights.double() * scale_b[..., None]
    fast, sum_error = _accumulation(draw, code)
    (exact, allowed), start = torch.zeros(2, m, n, dtype=torch.float64), 0
    for size, weight in zip(sizes.tolist(), exact_weights, strict=True):
        part = expected_gemm(exact_a[start : start + size], weight, torch.zeros(n), dtype, sum_error)
        exact[start : start + size], allowed[start : start + size], start = part.exact, part.allowed, start + size
    expected = Expected("out", dtype, exact, allowed)
    scale_a[start:] = scale_b[sizes == 0] = torch.nan  # Spare rows and empty groups must not reach the result.
    scales = draw.place("scale_a", scale_a), draw.place("scale_b", scale_b)
    a, b = draw.place("a", a), draw.place("weights", weights).mT
    sizes = draw.place("sizes", sizes.to(draw.pick("index", *INDICES)))

    def operator(out: Tensor | None) -> Tensor:
        return functional.grouped_scaled_mm(a, b, *scales, sizes, out_dtype=dtype, fast_accum=fast, out=out)

    return draw.case(draw.into(operator, expected), expected)


@case_generator(large=("x", "weight"))
def linear_w8a8i8(draw: Draw) -> Case:
    return _linear_8bit(draw, torch.int8, functional.linear_w8a8i8, _FLOAT32_SUM)


@case_generator(large=("x", "weight"))
def linear_fp8(draw: Draw) -> Case:
    fast, sum_error = _accumulation(draw, FP8)
    return _linear_8bit(draw, FP8, partial(functional.linear_fp8, fast_accum=fast), sum_error)


def _linear_8bit(draw: Draw, code: torch.dtype, operator: Callable[..., Tensor], sum_error: float) -> Case:
    m, n, k = _sizes(draw)
    dtype, largest, blocked = draw.dtype(), LARGEST_CODE[code], code == FP8 and draw.sometimes("blocks", 0.35)
    x, weight = draw.activations(dtype, m, k), _codes(draw, code, n, k)
    if blocked:
        weight_scale = draw.scales(0.002, count_blocks(n), count_blocks(k))
        exact_weight = weight.double() * spread(weight_scale, n, k)
    else:
        weight_scale = _scale(draw, "weight_scale", 0.002, (n,), (n, 1))
        exact_weight = _scaled(weight, weight_scale)
    bias, placed_bias = _bias(draw, n, dtype)
    given = draw.scales(4 / largest, 1) if draw.sometimes("input_scale", 0.2) else None
    exact_x, lead = _fake_quantize(x, code, blocked, given), _leading_sizes(draw, m)
    expected = expected_gemm(exact_x.view(*lead, k), exact_weight, bias, dtype, sum_error)
    operands = draw.place("x", x.view(*lead, k)), draw.place("weight", weight), draw.place("scale", weight_scale)
    input_scale = None if given is None else given.to(draw.device)
    run = draw.into(lambda out: operator(*operands, placed_bias, out, input_scale=input_scale), expected)
    return draw.case(run, expected)


@case_generator(large=("x",))
def linear_w4(draw: Draw) -> Case:
    m, n, k = _sizes(draw)
    dtype, group_size = draw.dtype(), draw_group_size(draw)
    group_of = torch.zeros(k, dtype=torch.int64) if group_size == -1 else torch.arange(k) // group_size
    groups, g_idx = 1 if group_size == -1 else ceil_div(k, group_size), None
    if draw.sometimes("act_order", 0.35):
        group_of = g_idx = group_of[draw.permutation(k)]
        if group_size != -1 and draw.sometimes("uneven_groups", 0.5):
            groups = draw.pick("groups", 2, groups + 1, 4 * groups + 1)
            group_of = g_idx = draw.integers(0, groups - 1, 2, k).amin(dim=0)  # The minimum makes the groups uneven.
    codes, scales = draw.integers(0, 15, n, k), draw.scales(0.02, n, groups).to(dtype)
    zeros = None if draw.sometimes("no_zeros", 0.25) else draw.integers(0, 15, n, groups)
    exact_weight = (codes - (8 if zeros is None else zeros[:, group_of])) * scales.double()[:, group_of]
    x = draw.activations(dtype, m, k)
    exact_x, sum_error, activation = x.double(), 3 * OPERAND_ROUNDING[dtype], None
    if draw.sometimes("int8_activations", 0.35):
        exact_x, sum_error, activation = _fake_quantize(x, torch.int8), _FLOAT32_SUM, "int8"
    shape = (*_leading_sizes(draw, m), k)
    bias, placed_bias = _bias(draw, n, dtype)
    expected = expected_gemm(exact_x.view(shape), exact_weight, bias, dtype, sum_error)
    weight = W4Weight.from_codes(codes, scales, zeros, group_size=group_size, g_idx=g_idx).to(draw.device)
    x = draw.place("x", x.view(shape))
    if draw.sometimes("prepacked", 0.6):
        weight = prepacked(weight)
    run = draw.into(lambda out: functional.linear_w4(x, weight, placed_bias, out, activation=activation), expected)
    return draw.case(run, expected)


@case_generator(large=("x",))
def linear(draw: Draw) -> Case:
    """Draw any scheme of the formats table. The weight's exact values are those of its own `dequantize`."""
    scheme, (m, n, k), dtype = draw.pick("scheme", *FORMATS), _sizes(draw), draw.dtype()
    floats = draw.normal(n, k) * spread(draw.scales(0.05, n, count_blocks(k)), k)
    weight = FORMATS[scheme].quantize(floats, draw_group_size(draw), draw.sometimes("symmetric", 0.3))
    weight, x = with_exact_scales(_as_in_checkpoints(draw, weight), dtype), draw.activations(dtype, m, k)
    exact_x, sum_error = exact_activations(x, scheme)
    shape = (*_leading_sizes(draw, m), k)
    bias, placed_bias = _bias(draw, n, dtype)
    expected = expected_gemm(exact_x.view(shape), weight.dequantize(torch.float64), bias, dtype, sum_error)
    x, weight = draw.place("x", x.view(shape)), weight.to(draw.device)
    if draw.sometimes("prepacked", 0.6):
        weight = prepacked(weight)
    return draw.case(draw.into(lambda out: functional.linear(x, weight, placed_bias, out), expected), expected)


def _as_in_checkpoints(draw: Draw, weight: QuantizedWeight) -> QuantizedWeight:
    """Sometimes add what our quantizers never make: an act-order, or global scales that differ between outputs."""
    n, k = weight.shape
    if isinstance(weight, NVFP4Weight) and draw.sometimes("joined", 0.6):
        return replace(weight, global_scales=weight.global_scales * draw.scales(1, n))
    if isinstance(weight, IntegerWeight) and weight.group_size != -1 and draw.sometimes("act_order", 0.3):
        g_idx, groups = draw.permutation(k) // weight.group_size, weight.scales.shape[1]
        if k and draw.sometimes("uneven_groups", 0.5):
            g_idx = draw.integers(0, groups - 1, 2, k).amin(dim=0)
        codes, scales, zeros = weight.stored_codes(), weight.scales, weight.zeros
        return weight.from_codes(codes, scales, zeros, group_size=weight.group_size, g_idx=g_idx)
    return weight


def with_exact_scales(weight: Weight, dtype: torch.dtype) -> Weight:
    """A kernel may round scales to the activations' dtype, so a case has scales that this rounding leaves alone."""
    return weight.map_tensors(lambda each: each.to(dtype).float() if each.dtype == torch.float32 else each)


def exact_activations(x: Tensor, scheme: str) -> tuple[Tensor, float]:
    """Return the float64 values that a scheme's GEMM multiplies, and the error allowed in its sums."""
    if scheme not in QUANTIZED_ACTIVATIONS:
        return x.double(), 3 * OPERAND_ROUNDING[x.dtype]
    code, blocked = QUANTIZED_ACTIVATIONS[scheme]
    return _fake_quantize(x, code, blocked), _FP8_SUM if code == FP8 else _FLOAT32_SUM


def _fake_quantize(x: Tensor, code: torch.dtype, blocked: bool = False, scale: Tensor | None = None) -> Tensor:
    """Quantize activations in float32, as the operators do, and dequantize them in float64."""
    largest = LARGEST_CODE[code]
    if scale is None:
        scale = (absmax(x.float(), blocked) / largest).clamp(min=SMALLEST_SCALE)
        scale = spread(scale, x.shape[1]) if blocked else scale
    steps = x.float() / scale
    codes = steps.clamp(-largest, largest).to(FP8) if code == FP8 else steps.round().clamp(-128, 127)
    return codes.double() * scale


def prepacked(plain: Weight) -> Weight:
    """Prepack a weight and check the round trip. No GEMM runs `unpack`, but state dicts and other backends do."""
    try:
        packed = plain.prepack()
        back = packed.unpack()
    except Exception as error:
        raise LayoutError(f"packing or unpacking {plain} raised {type(error).__name__}: {error}") from error
    for name, before in plain.tensors.items():
        after = getattr(back, name)
        if before.dtype != after.dtype or not torch.equal(before.double(), after.double()):  # `equal` takes no fp8.
            raise LayoutError(f"unpack does not give back the {name} of {packed}")
    return packed


def _sizes(draw: Draw) -> tuple[int, int, int]:
    return (
        draw.size("M", (1, 1, 2, 4, 8, 16, 32, 64, 256), (0, 3, 7, 13, 17, 33, 100, 130, 300)),
        draw.size("N", (16, 64, 192, 576), (0, 1, 7, 17, 100, 257, 1001)),
        draw.size("K", (64, 128, 576, 1536, 4096), (0, 1, 15, 33, 100, 250, 1031, 3420)),
    )


def draw_group_size(draw: Draw) -> int:
    return draw.size("group_size", (128, 128, 64, 32), (-1, 16, 48, 96, 256, 384, 2048))


def _codes(draw: Draw, code: torch.dtype, *shape: int) -> Tensor:
    return (draw.integers(-128, 127, *shape) if code == torch.int8 else 70 * draw.normal(*shape)).to(code)


def _accumulation(draw: Draw, code: torch.dtype) -> tuple[bool, float]:
    """Draw whether to pass `fast_accum`, and return that with the error then allowed in a sum."""
    fast = code == FP8 and draw.sometimes("fast_accum", 0.3)
    return fast, _FAST_FP8_SUM if fast else _FP8_SUM if code == FP8 else _FLOAT32_SUM


def _leading_sizes(draw: Draw, m: int) -> tuple[int, ...]:
    return draw.pick("lead", (m,), (m,), (1, m), () if m == 1 else (m, 1))


def _scale(draw: Draw, name: str, typical: float, *shapes: tuple[int, ...]) -> Tensor:
    scale = draw.scales(typical, *draw.pick(name, *shapes, *shapes, (), (1,)))
    if draw.sometimes(f"{name}_converted", 0.15):
        return scale.to(draw.pick("to", torch.float16, torch.bfloat16, torch.float64))
    return scale


def _bias(draw: Draw, n: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Draw a bias, and return its exact values and the operator's argument."""
    if not draw.sometimes("bias", 0.5):
        return torch.zeros(n, dtype=torch.float64), None
    bias = (3 * draw.normal(n)).to(torch.float32 if draw.sometimes("float32_bias", 0.2) else dtype)
    return bias.double(), draw.place("bias", bias)


def _scaled(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.double() * scale.double().reshape(-1, 1)


def expected_gemm(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, sum_error: float) -> Expected:
    sums, terms = x @ weight.T, (x.square() @ weight.square().T).sqrt()
    return Expected.rounded(dtype, sums + bias, sum_error * terms + 2.0**-22 * (sums.abs() + bias.abs()))
