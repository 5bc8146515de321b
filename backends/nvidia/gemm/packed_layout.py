"""Triton's packed layout: all that is in one int32 word belongs to one lane of a tensor core's A operand.

Rows are padded to tiles of 16, and columns to blocks of 32. With row = 16 tile + 8 lower + quad:

    codes       int32   [tile, (block, quad, pair)], and a word holds its codes in the order (odd, right, lower)
                4 bits: column = 32 block + 16 right + 2 pair + odd
                8 bits: column = 16 block + 2 pair + odd, as a word has room for half of a block
    scales      float32 [tile, (group, quad, lower)]
    zeros       int32   [tile, (two groups, quad)], and a word holds its bytes in the order (lower, group)
    FP4 scales  int32   as the zeros

One shift and one mask take two adjacent columns from a word's halves. Columns keep their order, so tokens need no
shuffle. `wgmma` gives a lane runs of two columns, and Triton's `mma.sync` runs of four, and a word suits both. A scale
for each output stays as it is.

Tokens in float16 need the exponent of each row's largest scale, which fills two more groups before the row's first zero
point or FP4 scale. In FP4 it passes over blocks of zeros, which may have any scale.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Layout
from infiniops.formats.fp4 import FP4Weight, NVFP4Weight
from infiniops.formats.integer import IntegerWeight
from infiniops.formats.nibbles import pack_words, unpack_pairs, unpack_words
from infiniops.formats.row_tiles import PLAIN_CODES, by_row, by_tile
from infiniops.utils.arithmetic import ceil_div
from infiniops.utils.checks import FP8

_ORDER = (0, 3, 2, 5, 6, 4, 1)
"""The stored order of [tile, lower, quad, block, right, pair, odd]."""


def _pack(weight: Any) -> list[Tensor]:
    (n, k), (bits, _) = weight.shape, PLAIN_CODES[weight.scheme]
    codes, scales, *others = weight.tensors.values()
    codes = unpack_words(codes, 8) if codes.dtype == torch.int32 else codes.view(torch.uint8)
    codes = pad(codes, (0, 4 * bits * ceil_div(k, 32) - codes.shape[1], 0, -n % 16))
    if isinstance(weight, FP4Weight):
        groups, width = scales.shape[1], weight.block[1] // 2
        in_use = (codes[:n, : groups * width] & 0x77).unflatten(1, (groups, width)).any(dim=2)
        scales = _pack_bytes(scales.view(torch.uint8), scales.view(torch.uint8) * in_use)
    elif isinstance(weight, IntegerWeight):
        scales, others = by_tile(scales), [_pack_bytes(others[0], (scales.view(torch.int32) >> 23).byte())]
    codes = (unpack_pairs(codes) if bits == 4 else codes).reshape(_code_shape(n, k, bits)).permute(_ORDER)
    return [pack_words(codes.flatten(1), bits), scales, *others]


def _unpack(weight: Any) -> list[Tensor]:
    (n, k), (bits, to_plain) = weight.shape, PLAIN_CODES[weight.scheme]
    codes, scales, *others = weight.tensors.values()
    shape = _code_shape(n, k, bits)
    codes = unpack_words(codes, bits).view([shape[each] for each in _ORDER]).permute([*map(_ORDER.index, range(7))])
    if isinstance(weight, FP4Weight):
        scales = _unpack_bytes(scales, n, ceil_div(k, weight.block[1]))
        scales = scales.view(FP8) if isinstance(weight, NVFP4Weight) else scales
    elif isinstance(weight, IntegerWeight):
        scales, others = by_row(scales)[:n], [_unpack_bytes(others[0], n, scales.shape[1] // 16)]
    return [to_plain(codes.flatten(3).flatten(0, 2)[:n, :k]), scales, *others]


def _pack_bytes(values: Tensor, exponents: Tensor) -> Tensor:
    """Pack a byte for each group, after the largest of the row's `exponents`."""
    values = pad(values, (2, values.shape[1] % 2))
    values[:, :2] = pad(exponents, (0, 1)).amax(dim=1, keepdim=True)
    return pack_words(by_tile(values, 2), 8)


def _unpack_bytes(words: Tensor, n: int, groups: int) -> Tensor:
    return by_row(unpack_words(words, 8), 2)[:n, 2 : 2 + groups]


def _code_shape(n: int, k: int, bits: int) -> tuple[int, ...]:
    return ceil_div(n, 16), 2, 8, ceil_div(k, 32) * bits // 4, 8 // bits, 8, 2


PACKED = Layout("triton_words", _pack, _unpack, schemes=tuple(PLAIN_CODES))
