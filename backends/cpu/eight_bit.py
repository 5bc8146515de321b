"""Per-token int8 quantization, and the 8-bit GEMMs.

A small int8 batch runs a register-blocked kernel with int32 accumulators. Larger batches and fp8 convert the weight to
float32 a panel at a time, and use PyTorch's GEMM.
"""

from dataclasses import replace

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from infiniops.backend import Call
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.linear_8bit import Linear8Bit, quantize_then_multiply
from infiniops.ops.quantize import Quantize
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.utils.arithmetic import EXACT_INT32_TERMS

from . import reference
from .jit import Floats, dense, float32_result, serial, threaded

Codes = NDArray[np.int8]

_MOST_INTEGER_ROWS = 32
"""With more tokens, it is faster to convert the weights for PyTorch's float32 GEMM."""
_PANEL = 512
"""How many outputs' weights are converted at once."""


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> None:
    if q.dtype != torch.int8 or zero_point is not None:  # Numba has no fp8, and no layer uses zero points.
        reference.quantize(call, operands, q, scale, zero_point)
        return
    if operands.scale is not None:
        scale.copy_(operands.scale)
    _quantize(dense(operands.x), operands.scale is None, q, scale)


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    a, weight = operands.a, operands.b.T
    if a.dtype == torch.int8 and operands.zero_point_a is None and _suits_integers(len(a), weight):
        result, scales = float32_result(out), (dense(operands.scale_a), dense(operands.scale_b))
        _gemm(a.contiguous(), weight, *scales, _bias(operands.bias), result)
        out.copy_(result)
        return
    operands = replace(operands, a=a.float())
    for start in range(0, len(weight), _PANEL):
        columns, blocks = slice(start, start + _PANEL), slice(start // BLOCK, (start + _PANEL) // BLOCK)
        scale = operands.scale_b[:, blocks] if operands.blocked else operands.scale_b[columns]
        bias = None if operands.bias is None else operands.bias[columns]
        reference.scaled_mm(call, replace(operands, b=weight[columns].T, scale_b=scale, bias=bias), out[:, columns])


def grouped_scaled_mm(call: Call, operands: GroupedScaledMM, out: Tensor) -> None:
    start = 0
    for group, size in enumerate(operands.m_sizes.tolist()):
        if size:
            scaled_mm(call, operands.group(group, slice(start, start + size)), out[start : start + size])
        start += size
    out[start:] = 0


linear_8bit = quantize_then_multiply(quantize, scaled_mm)


def linear_w8a8i8(call: Call, operands: Linear8Bit, out: Tensor) -> None:
    """Fuse quantization and the GEMM in one kernel, because call overhead dominates a small model's decoding step."""
    if operands.input_scale is not None or not _suits_integers(call.rows, operands.weight):
        linear_8bit(call, operands, out)
        return
    result = float32_result(out)
    _linear(dense(operands.input), operands.weight, dense(operands.weight_scale), _bias(operands.bias), result)
    if result is not out:
        out.copy_(result)


def _suits_integers(rows: int, weight: Tensor) -> bool:
    return rows <= _MOST_INTEGER_ROWS and weight.is_contiguous() and weight.shape[1] <= EXACT_INT32_TERMS


_NO_BIAS = np.empty(0, np.float32)


def _bias(bias: Tensor | None) -> Tensor | Floats:
    return _NO_BIAS if bias is None else dense(bias)


@serial
def _row_scale(x: Floats) -> np.float32:
    """Compute absmax / 127. Comparing the bits as integers keeps the order and lets a NaN reach the scale."""
    bits, maximum = x.view(np.int32), np.int32(0)
    for k in range(len(bits)):
        maximum = max(maximum, np.int32(bits[k] & 0x7FFFFFFF))
    scale = np.int32(maximum).view(np.float32) / np.float32(127)
    return np.float32(SMALLEST_SCALE) if scale < SMALLEST_SCALE else scale


@serial
def _round_row(x: Floats, scale: np.float32, codes: Codes) -> None:
    for k in range(len(x)):
        steps = np.rint(x[k] / scale)
        codes[k] = np.int32(min(max(steps, np.float32(-128)), np.float32(127))) if steps == steps else 0


@serial
def _four_outputs(
    a: Codes, weight: Codes, first: int, scale_a: Floats, scale_b: Floats, bias: Floats, out: Floats
) -> None:
    """Four weight rows share each load of `a`. Casting to int32 at each step stops Numba widening the SIMD lanes."""
    last = len(weight) - 1
    w0, w1, w2, w3 = (
        weight[first],
        weight[min(first + 1, last)],
        weight[min(first + 2, last)],
        weight[min(first + 3, last)],
    )
    for m in range(len(a)):
        token = a[m]
        s0 = s1 = s2 = s3 = np.int32(0)
        for k in range(len(token)):
            x = np.int32(token[k])
            s0, s1 = np.int32(s0 + x * w0[k]), np.int32(s1 + x * w1[k])
            s2, s3 = np.int32(s2 + x * w2[k]), np.int32(s3 + x * w3[k])
        for n in range(first, min(first + 3, last) + 1):
            # The epilogue is in float64, so that fast-math reordering of the three factors cannot change the result.
            out[m, n] = np.float64((s0, s1, s2, s3)[n - first]) * scale_a[m] * scale_b[n] + (
                bias[n] if len(bias) else 0
            )


@threaded
def _quantize(x: Floats, dynamic: bool, codes: Codes, scales: Floats) -> None:
    for m in prange(len(x)):
        found = _row_scale(x[m])
        _round_row(x[m], found if dynamic else scales[m], codes[m])
        if dynamic or np.isnan(found):
            scales[m] = found


@threaded
def _gemm(a: Codes, weight: Codes, scale_a: Floats, scale_b: Floats, bias: Floats, out: Floats) -> None:
    for block in prange((len(weight) + 3) // 4):
        _four_outputs(a, weight, 4 * block, scale_a, scale_b, bias, out)


@threaded
def _linear(x: Floats, weight: Codes, weight_scale: Floats, bias: Floats, out: Floats) -> None:
    codes, scales = np.empty(x.shape, np.int8), np.empty(len(x), np.float32)
    for m in range(len(x)):
        scales[m] = _row_scale(x[m])
        _round_row(x[m], scales[m], codes[m])
    for block in prange((len(weight) + 3) // 4):
        _four_outputs(codes, weight, 4 * block, scales, weight_scale, bias, out)
