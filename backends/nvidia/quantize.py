"""Quantizes one row in each program, to int8 or fp8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.quantize import LARGEST_CODE, SMALLEST_SCALE, Quantize


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor) -> None:
    x, given, codes = operands.x, operands.scale, q.view(torch.int8)
    _quantize[(x.shape[0],)](
        *(x, given, codes, scale, x.shape[1], x.stride(), 0 if given is None else given.stride(0)),
        LARGEST_CODE=LARGEST_CODE[q.dtype],
        SMALLEST_SCALE=SMALLEST_SCALE,
        BLOCK=2048,
    )


@triton.jit(do_not_specialize=["given_stride"], do_not_specialize_on_alignment=["given"])
def _quantize(
    x: tl.tensor,
    given: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    x_stride: tl.tuple,
    given_stride: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride[0]
    if given is None:
        # Magnitudes are compared as integers, which keeps their order and puts NaN on top: it must reach the scale.
        maxima = tl.zeros((BLOCK,), tl.int32)
        for start in range(0, k, BLOCK):
            columns = start + tl.arange(0, BLOCK).to(tl.int64)
            values = tl.load(x + columns * x_stride[1], mask=columns < k, other=0.0).to(tl.float32)
            maxima = tl.maximum(maxima, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        scale = tl.div_rn(tl.max(maxima).to(tl.float32, bitcast=True), LARGEST_CODE)
        smallest = tl.full((), SMALLEST_SCALE, tl.float32)
        scale = tl.where(scale < smallest, smallest, scale)
    else:
        scale = tl.load(given + row * given_stride)
    tl.store(scales + row, scale)
    for start in range(0, k, BLOCK):
        columns = start + tl.arange(0, BLOCK).to(tl.int64)
        steps = tl.div_rn(tl.load(x + columns * x_stride[1], mask=columns < k).to(tl.float32), scale)
        rounded = _round_to_int8(steps) if LARGEST_CODE == 127 else _round_to_fp8(steps)
        tl.store(codes + row * k + columns, rounded, mask=columns < k)


@triton.jit
def _round_to_int8(steps: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds half to even and leaves the integer in the lowest bits. NaN becomes 0."""
    clamped = tl.where(steps == steps, tl.minimum(tl.maximum(steps, -128.0), 127.0), 0.0)
    return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _round_to_fp8(steps: tl.tensor) -> tl.tensor:
    """The bits of the nearest e4m3 number. Triton's own cast needs sm_89, and its interpreter rounds wrongly."""
    magnitude = tl.minimum(tl.abs(steps), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # Drop 20 bits, half to even; rebias.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # The last place of 2^14 is 2^-9.
    code = tl.where(steps == steps, tl.where(magnitude < 2.0**-6, subnormal, normal), 0x7F)
    return (code | steps.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
