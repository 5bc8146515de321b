"""`linear` for the 8-bit and FP4 weight-only formats, in float32 and on the plain layout.

A small batch decodes one row of the weight at a time, which stays in the L1 cache while every token multiplies it. A
larger one decodes a panel of rows at a time for PyTorch's GEMM. The formats differ only in `_decode_row`.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from infiniops.backend import Call
from infiniops.formats.fp4 import E2M1_MAGNITUDES
from infiniops.formats.integer.act_order import take_columns
from infiniops.ops.linear import Linear

from .jit import Floats, dense, float32_result, serial, threaded

Bytes = NDArray[np.uint8]

SCHEMES = ("w8a16", "fp8a16", "mxfp4", "nvfp4")
_W8, _FP8, _MXFP4, _NVFP4 = range(len(SCHEMES))

_MOST_DIRECT_ROWS = 16
"""With more tokens, it is faster to decode the weights for PyTorch's float32 GEMM."""
_PANEL = 512
"""How many outputs' weights are decoded at once for that."""
_TASK = 16
"""How many outputs share a row buffer."""

# The value of each byte in each number type. Numba compiles these tables in as constants.
_BYTES = np.arange(256)
_E8M0 = np.append(2.0 ** (_BYTES[:255] - 127), np.nan).astype(np.float32)
_E4M3 = np.where(_BYTES < 8, _BYTES / 512, (8 + _BYTES % 8) * 2.0 ** (_BYTES // 8 - 10))[:127]
_E4M3 = np.array([*_E4M3, np.nan, *-_E4M3, np.nan], np.float32)
_E2M1 = np.array([*E2M1_MAGNITUDES, *np.negative(E2M1_MAGNITUDES)], np.float32)
_E2M1_PAIRS = np.stack([_E2M1[_BYTES % 16], _E2M1[_BYTES // 16]], axis=1)


def linear(call: Call, operands: Linear, out: Tensor) -> None:
    weight, order = operands.weight.stored, operands.weight.tensors.get("order")
    x = dense(operands.input if order is None else take_columns(operands.input, order))
    (n, k), result, arguments = weight.shape, float32_result(out), _arguments(weight)
    padded = k + k % 2  # FP4 is decoded in pairs.
    if call.rows <= _MOST_DIRECT_ROWS:
        _gemm(x, padded, result, *arguments)
    else:
        decoded = x.new_empty(min(n, _PANEL), padded)
        for start in range(0, n, _PANEL):
            panel = decoded[: n - start]
            _decode(start, panel, *arguments)
            torch.mm(x, panel[:, :k].T, out=result[:, start : start + _PANEL])
    out.copy_(result if operands.bias is None else result.add_(operands.bias))


def _arguments(weight: Any) -> tuple[int, Tensor, Tensor, Tensor, int]:
    """Give every format the same types, so that the kernels compile once.

    They are the format's number, its codes as bytes, its side bytes (zero points or block scales), its float32 scales,
    and the number of inputs in a group or block.
    """
    kind, codes = SCHEMES.index(weight.scheme), weight.codes.view(torch.uint8)
    if kind == _W8:
        return kind, codes, weight.zeros, weight.scales, weight.group_width
    if kind == _FP8:
        return kind, codes, codes, weight.scales[:, None], 0
    floats = weight.global_scales[:, None] if kind == _NVFP4 else codes.new_empty(0, 0, dtype=torch.float32)
    return kind, codes, weight.scales.view(torch.uint8), floats, weight.block[1]


@threaded
def _gemm(
    x: Floats, padded: int, out: Floats, kind: int, codes: Bytes, side: Bytes, floats: Floats, width: int
) -> None:
    for task in prange((len(codes) + _TASK - 1) // _TASK):
        row = np.empty(padded, np.float32)
        for n in range(task * _TASK, min((task + 1) * _TASK, len(codes))):
            _decode_row(n, row, kind, codes, side, floats, width)
            for m in range(len(x)):
                out[m, n] = _dot(x[m], row)


@threaded
def _decode(start: int, out: Floats, kind: int, codes: Bytes, side: Bytes, floats: Floats, width: int) -> None:
    for index in prange(len(out)):
        _decode_row(start + np.int64(index), out[index], kind, codes, side, floats, width)


@serial
def _dot(x: Floats, row: Floats) -> np.float32:
    total = np.float32(0)
    for k in range(len(x)):
        total += x[k] * row[k]
    return total


@serial
def _decode_row(n: int, row: Floats, kind: int, codes: Bytes, side: Bytes, floats: Floats, width: int) -> None:
    """Indices are unsigned, as Numba checks others for a negative value, and int32 casts keep the SIMD lanes narrow."""
    own, end = codes[n], codes.shape[1]
    if kind == _W8:
        for group in range(floats.shape[1]):
            zero, scale = np.int32(side[n, group]), floats[n, group]
            for k in range(np.uint64(group * width), np.uint64(min((group + 1) * width, end))):
                row[k] = np.float32(np.int32(np.int32(own[k]) - zero)) * scale
    elif kind == _FP8:
        scale = floats[n, 0]
        for k in range(end):
            row[k] = _E4M3[own[k]] * scale
    else:
        for block in range(side.shape[1]):
            scale = _E8M0[side[n, block]] if kind == _MXFP4 else _E4M3[side[n, block]] * floats[n, 0]
            for j in range(np.uint64(block * width // 2), np.uint64(min((block + 1) * width // 2, end))):
                pair = own[j]
                row[j + j], row[j + j + np.uint64(1)] = _E2M1_PAIRS[pair, 0] * scale, _E2M1_PAIRS[pair, 1] * scale
