"""Quantizes to int8 or fp8. A program takes the columns that share a scale: `width` of them, or the end of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.quantize import LARGEST_CODE, SMALLEST_SCALE, Quantize


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> None:
    x, given, (m, k) = operands.x, operands.scale, q.shape
    _quantize[(scale.numel(),)](
        *(x, given, q.view(torch.int8), scale, zero_point, k, operands.block or k, scale.numel() // m, x.stride()),
        0 if given is None else given.stride(0),
        FP8=q.dtype != torch.int8,
        STEPS=LARGEST_CODE[q.dtype] if zero_point is None else 255.0,
        SMALLEST_SCALE=SMALLEST_SCALE,
        BLOCK=operands.block or 2048,
        num_warps=1 if operands.block else 4,
    )


@triton.jit(do_not_specialize=["scales_per_row", "given_stride"], do_not_specialize_on_alignment=["given"])
def _quantize(
    x: tl.tensor,
    given: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    scales_per_row: tl.tensor,
    x_stride: tl.tuple,
    given_stride: tl.tensor,
    FP8: tl.constexpr,
    STEPS: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    row, first = span // scales_per_row, span % scales_per_row * width
    x += row * x_stride[0]
    if given is None:
        # Magnitudes are compared as integers, which keeps their order and puts NaN on top: it must reach the scale.
        above, below = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, width, BLOCK):
            columns = first + start + tl.arange(0, BLOCK)
            values = tl.load(x + columns * x_stride[1], mask=columns < k, other=0.0).to(tl.float32)
            bits = values.to(tl.int32, bitcast=True)
            if zero_points is None:
                above = tl.maximum(above, bits & 0x7FFFFFFF)
            else:
                above, below = tl.maximum(above, bits), tl.maximum(below, tl.where(bits < 0, bits & 0x7FFFFFFF, 0))
        scale = tl.div_rn(tl.max(above).to(tl.float32, bitcast=True), STEPS)
        if zero_points is not None:
            depth = tl.max(below).to(tl.float32, bitcast=True)
            scale += tl.div_rn(depth, STEPS)
        smallest = tl.full((), SMALLEST_SCALE, tl.float32)
        scale = tl.where(scale < smallest, smallest, scale)
    else:
        scale = tl.load(given + span * given_stride)
    tl.store(scales + span, scale)
    zero_point = 0
    if zero_points is not None:
        zero_point = _round_to_int8(tl.div_rn(depth, scale), -128)
        tl.store(zero_points + span, zero_point)
    for start in range(0, width, BLOCK):
        columns = first + start + tl.arange(0, BLOCK)
        steps = tl.div_rn(tl.load(x + columns * x_stride[1], mask=columns < k).to(tl.float32), scale)
        rounded = _round_to_fp8(steps) if FP8 else _round_to_int8(steps, zero_point).to(tl.int8)
        tl.store(codes + row * k + columns, rounded, mask=columns < k)


@triton.jit
def _round_to_int8(steps: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds half to even and leaves the integer in the lowest bits. NaN becomes 0."""
    shifted = tl.minimum(tl.maximum(steps, -512.0), 512.0) + 12582912.0
    code = shifted.to(tl.int32, bitcast=True) - 0x4B400000 + offset
    return tl.where(steps == steps, tl.minimum(tl.maximum(code, -128), 127), 0)


@triton.jit
def _round_to_fp8(steps: tl.tensor) -> tl.tensor:
    """The bits of the nearest e4m3 number. Triton's own cast needs sm_89, and its interpreter rounds wrongly."""
    magnitude = tl.minimum(tl.abs(steps), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # Drop 20 bits, half to even; rebias.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # The last place of 2^14 is 2^-9.
    code = tl.where(steps == steps, tl.where(magnitude < 2.0**-6, subnormal, normal), 0x7F)
    return (code | steps.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
