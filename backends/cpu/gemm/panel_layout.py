"""The CPU's layout: panels of 16 outputs, which are innermost so that a vector's lanes run across them.

codes            int32 [panel, word, output]     a word is 32 bits of a row, and rows are padded to 16 inputs
scales, zeros          [panel, group, output]
a scale for each output [panel, output]
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Layout
from infiniops.utils.arithmetic import ceil_div

PANEL = 16
STEP = 16
"""Kernels take this many inputs at a time. Every group of a weight is a multiple of it."""

_CODES = {
    "w4a16": (4, torch.int32),
    "w4a8": (4, torch.int32),
    "w8a16": (8, torch.uint8),
    "fp8a16": (8, torch.float8_e4m3fn),
    "mxfp4": (4, torch.uint8),
    "nvfp4": (4, torch.uint8),
}
"""The bits of each scheme's codes, and their dtype in the plain layout."""


def _pack(weight: Any) -> list[Tensor]:
    (n, k), (codes, *others), (bits, _) = weight.shape, weight.tensors.values(), _CODES[weight.scheme]
    padded = codes.new_zeros(n, ceil_div(k, STEP) * STEP * bits // 32, dtype=torch.int32)
    if padded.numel():
        padded.view(torch.uint8)[:, : codes.shape[1] * codes.itemsize] = codes.view(torch.uint8)

    def by_panel(rows: Tensor) -> Tensor:
        whole = pad(rows, (0, 0) * (rows.ndim - 1) + (0, -n % PANEL))
        return whole.view(ceil_div(n, PANEL), PANEL, *rows.shape[1:]).movedim(1, -1)

    return [by_panel(each) for each in (padded, *others)]


def _unpack(weight: Any) -> list[Tensor]:
    (n, k), (bits, dtype) = weight.shape, _CODES[weight.scheme]
    words, *others = (each.movedim(-1, 1).flatten(0, 1)[:n] for each in weight.tensors.values())
    codes = words.contiguous().unsqueeze(-1).view(dtype).flatten(1)
    return [codes[:, : ceil_div(k * bits, 8 * dtype.itemsize)], *others]


PANELS = Layout("cpu_panels", _pack, _unpack, schemes=tuple(_CODES))
