"""The product of floating-point tokens and 4-bit weights."""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.linear_w4 import LinearW4A16

from .jit import Floats, dense, float32_result, serial, threaded
from .panel_layout import PANEL, PANELS

Words = NDArray[np.int32]
Zeros = NDArray[np.uint8]

_MOST_DIRECT_ROWS = 8
"""With more tokens, expanding a few panels at a time for PyTorch's float32 product pays."""
_PANELS_AT_ONCE = 8


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x, weight = dense(operands.input), operands.weight.repack(PANELS.name)
    (n, k), words_per_group = weight.shape, weight.group_width // 8
    result = float32_result(out)
    if call.rows <= _MOST_DIRECT_ROWS:
        _multiply(x, weight.codes, weight.scales, weight.zeros, words_per_group, result)
    else:
        expanded = x.new_empty(k, _PANELS_AT_ONCE * PANEL)
        for first in range(0, len(weight.codes), _PANELS_AT_ONCE):
            panels = slice(first, first + _PANELS_AT_ONCE)
            _expand(weight.codes[panels], weight.scales[panels], weight.zeros[panels], words_per_group, expanded)
            start, stop = first * PANEL, min((first + _PANELS_AT_ONCE) * PANEL, n)
            torch.mm(x, expanded[:, : stop - start], out=result[:, start:stop])
    out.copy_(result if operands.bias is None else result.add_(operands.bias))


@threaded
def _multiply(x: Floats, codes: Words, scales: Floats, zeros: Zeros, words_per_group: int, out: Floats) -> None:
    """Nibbles are masked where they lie, and x is divided by the powers of 16 beforehand; the last is shifted, as
    it holds the sign bit. The zero point is applied once a group, to the group's sum of x."""
    panels, words, _ = codes.shape
    shrunk, group_sums = np.empty((len(x), words, 8), np.float32), np.empty((len(x), scales.shape[1]), np.float32)
    for m in range(len(x)):
        for group in range(scales.shape[1]):
            group_sums[m, group] = 0
        for k in range(8 * words):
            value = x[m, k] if k < x.shape[1] else np.float32(0)
            shrunk[m, k // 8, k % 8] = value / np.float32(1 << (4 * (k % 8) % 28))
            group_sums[m, k // 8 // words_per_group] += value
    for panel in prange(panels):
        sums, group_sum = np.empty(PANEL, np.float32), np.empty(PANEL, np.float32)
        for m in range(len(x)):
            sums[:] = 0
            for group in range(scales.shape[1]):
                for j in range(PANEL):
                    group_sum[j] = -np.float32(zeros[panel, group, j]) * group_sums[m, group]
                for word in range(group * words_per_group, min((group + 1) * words_per_group, words)):
                    _add_word(codes[panel, word], shrunk[m, word], group_sum)
                for j in range(PANEL):
                    sums[j] += group_sum[j] * scales[panel, group, j]
            for j in range(min(PANEL, out.shape[1] - panel * PANEL)):
                out[m, panel * PANEL + j] = sums[j]


@serial
def _add_word(words: Words, x: Floats, sums: Floats) -> None:
    x0, x1, x2, x3, x4, x5, x6, x7 = x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]
    for j in range(len(words)):
        w = words[j]
        low = (
            _as_float(w & 0xF) * x0 + _as_float(w & 0xF0) * x1 + _as_float(w & 0xF00) * x2 + _as_float(w & 0xF000) * x3
        )
        high = _as_float(w & 0xF0000) * x4 + _as_float(w & 0xF00000) * x5 + _as_float(w & 0xF000000) * x6
        sums[j] += low + high + _as_float(w >> 28 & 0xF) * x7


@serial
def _as_float(integer: int) -> np.float32:
    """Through int32: Numba widens integers to 64 bits, whose conversion does not vectorize."""
    return np.float32(np.int32(integer))


@threaded
def _expand(codes: Words, scales: Floats, zeros: Zeros, words_per_group: int, out: Floats) -> None:
    for k in prange(len(out)):
        word, shift = np.int64(k) // 8, np.int32(k % 8 * 4)
        for panel in range(len(codes)):
            words, row = codes[panel, word], out[k, panel * PANEL :]
            scale, zero = scales[panel, word // words_per_group], zeros[panel, word // words_per_group]
            for j in range(len(words)):
                row[j] = _as_float((np.int32(words[j] >> shift) & 15) - zero[j]) * scale[j]
