"""Weights prepacked as MMA fragments: the order in which a warp holds a 16 x 16 A operand (ptx/mma.cuh).

Rows are padded to tiles of 16, and columns to a multiple of 64. A lane's 16 contiguous bytes are one part, and feed
four mmas of 4-bit codes or two of 8-bit codes:

    codes   int32   [tile, (part, quad, lane_in_quad, mma, codes of that mma)]
            row = 16 tile + 8 lower + quad;  column = 16 (mmas in a part * part + mma) + 8 right + 2 lane_in_quad + odd
            4-bit integers are in nibble 4 odd + 2 right + lower, so that a shift and a mask yield two adjacent columns
            E2M1 codes have the bits of those nibbles moved to `_E2M1_BITS`
            8-bit codes are in byte 4 right + 2 lower + odd
    scales  float32 [tile, (group, quad, lower)], or in 16 bits for integer weights
            For FP4 a group is 64 columns, and an element is an int16 or an int32 of their two or four scales.
    zeros   uint8   likewise

A scale for each output stays as it is. Columns keep their order, so tokens need no shuffle.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import Layout, QuantizedWeight
from infiniops.formats.fp4 import FP4Weight, NVFP4Weight
from infiniops.formats.nibbles import pack_words, unpack_pairs, unpack_words
from infiniops.formats.row_tiles import PLAIN_CODES, by_row, by_tile
from infiniops.utils.arithmetic import ceil_div
from infiniops.utils.checks import FP8

from .weight_formats import KERNEL_FORMATS, weight_tensors

_ORDERS = {4: (0, 3, 2, 6, 4, 7, 5, 1), 8: (0, 3, 2, 6, 4, 5, 1, 7)}
"""By the width of a code, the stored order of [tile, lower, quad, part, mma, right, lane_in_quad, odd]."""

_E2M1_PAIRS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))
_E2M1_BITS = tuple((bit + 16 * odd) % 32 for odd in (0, 1) for pair in _E2M1_PAIRS for bit in pair)
"""Where each bit of a word of nibbles goes, so that `E2m1Format` in fp4.cuh finds bf16 pairs in few instructions."""
_NIBBLE_BITS = tuple(map(_E2M1_BITS.index, range(32)))


def _pack(weight: QuantizedWeight) -> list[Tensor]:
    (n, k), found = weight.shape, KERNEL_FORMATS[weight.scheme]
    codes, scales, zeros, output_scales = weight_tensors(weight)
    codes = unpack_words(codes, 8) if codes.dtype == torch.int32 else codes.view(torch.uint8)
    codes = pad(codes, (0, 8 * found.bits * ceil_div(k, 64) - codes.shape[1], 0, -n % 16))
    codes = (unpack_pairs(codes) if found.bits == 4 else codes).view(_fragment_shape(n, k, found.bits))
    codes = pack_words(codes.permute(_ORDERS[found.bits]).flatten(1), found.bits)
    if isinstance(weight, FP4Weight):
        codes, size = _move_bits(codes, _E2M1_BITS), found.scale_bytes
        scales = pad(weight.scales.view(torch.uint8), (0, -weight.scales.shape[1] % size))
        scales = scales.flatten().view(torch.int16 if size == 2 else torch.int32).view(n, ceil_div(k, 64))
    grouped = (by_tile(each) for each in (scales, zeros) if each is not None)
    return [each for each in (codes, *grouped, output_scales) if each is not None]


def _unpack(weight: QuantizedWeight) -> list[Tensor]:
    (n, k), (bits, to_plain) = weight.shape, PLAIN_CODES[weight.scheme]
    codes, scales, zeros, output_scales = weight_tensors(weight)
    scales, zeros = (None if each is None else by_row(each)[:n] for each in (scales, zeros))
    if scales is not None and isinstance(weight, FP4Weight):
        codes, scales = _move_bits(codes, _NIBBLE_BITS), scales.contiguous().unsqueeze(2).view(torch.uint8)
        scales = scales.flatten(1)[:, : ceil_div(k, weight.block[1])]
        scales = scales.view(FP8) if isinstance(weight, NVFP4Weight) else scales
    elif scales is not None:
        scales = scales.float()
    shape, order = _fragment_shape(n, k, bits), _ORDERS[bits]
    codes = unpack_words(codes, bits).view([shape[each] for each in order]).permute([*map(order.index, range(8))])
    codes = to_plain(codes.flatten(3).flatten(0, 2)[:n, :k])
    return [each for each in (codes, scales, zeros, output_scales) if each is not None]


def _fragment_shape(n: int, k: int, bits: int) -> tuple[int, ...]:
    return ceil_div(n, 16), 2, 8, ceil_div(k, 64) * bits // 4, 16 // bits, 2, 4, 2


def _move_bits(words: Tensor, places: tuple[int, ...]) -> Tensor:
    """Move bit i of each int32 word to bit `places[i]`, by looking up each of its bytes."""
    table = torch.tensor(_byte_tables(places), device=words.device).int()
    moved = torch.zeros_like(words)
    for byte in range(4):
        moved |= table[byte].index_select(0, (words >> 8 * byte & 255).flatten()).view_as(words)
    return moved


@cache
def _byte_tables(places: tuple[int, ...]) -> list[list[int]]:
    return [
        [sum((value >> bit & 1) << places[8 * byte + bit] for bit in range(8)) for value in range(256)]
        for byte in range(4)
    ]


FRAGMENTS = Layout("mma_fragments", _pack, _unpack, schemes=tuple(KERNEL_FORMATS), narrow_scales=True)
