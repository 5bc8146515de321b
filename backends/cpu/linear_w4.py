"""The 4-bit GEMM in float32, vectorized across a panel of 64 outputs.

A small batch dequantizes the codes in registers. A larger one dequantizes a few panels at a time for PyTorch's GEMM.
"""

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Call
from infiniops.ops.linear_w4 import LinearW4A16

from .eight_bit import quantize
from .jit import Floats, dense, float32_result, serial, threaded
from .panel_layout import PANEL, PANELS

Words = NDArray[np.int32]
Zeros = NDArray[np.uint8]

_MOST_DIRECT_ROWS = 8
"""With more tokens, it is faster to dequantize the weights for PyTorch's float32 GEMM."""
_PANELS_AT_ONCE = 8


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x, token_scales = operands.tokens(call, quantize)
    x, weight = dense(x), operands.weight.stored.repack(PANELS.name)
    (n, k), words_per_group = weight.shape, weight.group_width // 8
    result = float32_result(out)
    if call.rows <= _MOST_DIRECT_ROWS:
        _gemm(pad(x, (0, -k % 8)) if k % 8 else x, weight.codes, weight.scales, weight.zeros, words_per_group, result)
    else:
        dequantized = x.new_empty(k, _PANELS_AT_ONCE * PANEL)
        for first in range(0, len(weight.codes), _PANELS_AT_ONCE):
            panels = slice(first, first + _PANELS_AT_ONCE)
            _dequantize(weight.codes[panels], weight.scales[panels], weight.zeros[panels], words_per_group, dequantized)
            start, stop = first * PANEL, min((first + _PANELS_AT_ONCE) * PANEL, n)
            torch.mm(x, dequantized[:, : stop - start], out=result[:, start:stop])
    if token_scales is not None:
        result.mul_(token_scales[:, None])
    out.copy_(result if operands.bias is None else result.add_(operands.bias))


@threaded
def _gemm(x: Floats, codes: Words, scales: Floats, zeros: Zeros, words_per_group: int, out: Floats) -> None:
    """`x` is padded to a multiple of 8 columns, as a word holds 8 codes."""
    for panel in prange(len(codes)):
        sums, group_sums = np.empty(PANEL, np.float32), np.empty(PANEL, np.float32)
        for m in range(len(x)):
            sums[:] = 0
            for group in range(scales.shape[1]):
                first = group * words_per_group
                words = codes[panel, first : first + words_per_group]
                _sum_group(words, zeros[panel, group], x[m, 8 * first :], group_sums)
                for j in range(PANEL):
                    sums[j] += group_sums[j] * scales[panel, group, j]
            for j in range(min(PANEL, out.shape[1] - panel * PANEL)):
                out[m, panel * PANEL + j] = sums[j]


@serial
def _sum_group(words: Words, zeros: Zeros, x: Floats, sums: Floats) -> None:
    """Accumulate one group's dot products for a panel.

    The zero point is subtracted from each code, which is exact. Subtracting it from the sum would cause cancellation
    where x has a mean. The inner loop is short, so it has a constant length and no call or view between words.
    """
    sums[:] = 0
    for word in range(len(words)):
        k = 8 * word
        x0, x1, x2, x3, x4, x5, x6, x7 = x[k], x[k + 1], x[k + 2], x[k + 3], x[k + 4], x[k + 5], x[k + 6], x[k + 7]
        for j in range(PANEL):
            w, z = words[word, j], zeros[j]
            low = _step(w, 0, z) * x0 + _step(w, 4, z) * x1 + _step(w, 8, z) * x2 + _step(w, 12, z) * x3
            high = _step(w, 16, z) * x4 + _step(w, 20, z) * x5 + _step(w, 24, z) * x6 + _step(w, 28, z) * x7
            sums[j] += low + high


@serial
def _step(word: int, shift: int, zero: int) -> np.float32:
    """Compute `code - zero` in int32. Numba would widen it to int64, whose conversion to float does not vectorize."""
    return np.float32(np.int32((np.int32(word >> shift) & 15) - zero))


@threaded
def _dequantize(codes: Words, scales: Floats, zeros: Zeros, words_per_group: int, out: Floats) -> None:
    for k in prange(len(out)):
        word, shift = np.int64(k) // 8, k % 8 * 4 & 31
        for panel in range(len(codes)):
            words, row = codes[panel, word], out[k, panel * PANEL :]
            scale, zero = scales[panel, word // words_per_group], zeros[panel, word // words_per_group]
            for j in range(len(words)):
                row[j] = _step(words[j], shift, zero[j]) * scale[j]
