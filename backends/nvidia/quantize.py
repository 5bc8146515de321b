"""Per-token or per-block quantization to int8 or fp8, in two passes: one finds the amax and one rounds.

A program takes one group, which is the columns that share a scale: `width` of them, or the end of a row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE
from infiniops.ops.quantize import Quantize

from .codes import abs_bits, round_to_fp8, round_to_int8
from .kernel import Kernel


def quantize(
    plan: Plan, call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> None:
    """int8 codes may also go to a `q` of float16 or float32, for a GEMM that multiplies them as floats."""
    x, given, (m, k), fp8 = operands.x, operands.scale, q.shape, operands.dtype != torch.int8
    codes = q.view(torch.int8) if fp8 else q
    _quantize.plan(
        plan,
        scale.numel(),
        *(x, given, codes, scale, zero_point, k, operands.block or k, scale.numel() // m, x.stride()),
        0 if given is None else given.stride(0),
        FP8=fp8,
        CODE_RANGE=LARGEST_CODE[operands.dtype] if zero_point is None else 255.0,
        SMALLEST_SCALE=SMALLEST_SCALE,
        BLOCK=operands.block or 2048,
        num_warps=1 if operands.block else 4,
    )


@Kernel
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
    CODE_RANGE: tl.constexpr,
    SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    row, first = group // scales_per_row, group % scales_per_row * width
    x += row * x_stride[0]
    if given is None:
        above, below = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
        for start in range(0, width, BLOCK):
            columns = first + start + tl.arange(0, BLOCK)
            values = tl.load(x + columns * x_stride[1], mask=columns < k, other=0.0).to(tl.float32)
            bits, magnitudes = values.to(tl.int32, bitcast=True), abs_bits(values)
            if zero_points is None:
                above = tl.maximum(above, magnitudes)
            else:
                above, below = tl.maximum(above, bits), tl.maximum(below, tl.where(bits < 0, magnitudes, 0))
        scale = tl.div_rn(tl.max(above).to(tl.float32, bitcast=True), CODE_RANGE)
        if zero_points is not None:
            negative_amax = tl.max(below).to(tl.float32, bitcast=True)
            scale += tl.div_rn(negative_amax, CODE_RANGE)
        smallest = tl.full((), SMALLEST_SCALE, tl.float32)
        scale = tl.where(scale < smallest, smallest, scale)
    else:
        scale = tl.load(given + group * given_stride)
    zero_point, nans = 0, tl.zeros((BLOCK,), tl.int1)
    if zero_points is not None:
        zero_point = round_to_int8(tl.div_rn(negative_amax, scale), -128)
        tl.store(zero_points + group, zero_point)
    for start in range(0, width, BLOCK):
        columns = first + start + tl.arange(0, BLOCK)
        values = tl.load(x + columns * x_stride[1], mask=columns < k, other=0.0).to(tl.float32)
        scaled, nans = tl.div_rn(values, scale), nans | (values != values)
        rounded = round_to_fp8(scaled) if FP8 else round_to_int8(scaled, zero_point).to(tl.int8)
        tl.store(codes + row * k + columns, rounded.to(codes.dtype.element_ty), mask=columns < k)
    if given is not None and not FP8:
        scale = tl.where(tl.max(nans.to(tl.int32)) > 0, float("nan"), scale)
    tl.store(scales + group, scale)
