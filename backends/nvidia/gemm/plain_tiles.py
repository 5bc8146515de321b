"""Decoding a tile of a plain weight.

No weight is rounded. A tile holds values that the tokens' dtype represents exactly, and any scale that would spoil that
multiplies the float32 sums instead.
"""

import triton
import triton.language as tl

from ..codes import decode_fp8, widen


@triton.jit
def load_weight_tile(
    codes: tl.tensor,
    zeros: tl.tensor,
    tile_scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    row_length: tl.tensor,
    groups: tl.tensor,
    group_width: tl.tensor,
    ENCODING: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Decode `BLOCK_K` columns of `rows` from `start` on. Columns past the end are finite, as zeros multiply them."""
    codes += rows[:, None] * row_length
    if ENCODING == "uint4":
        tile = _unpack_nibbles(_load_columns(codes, start // 8, row_length, BLOCK_K // 8), 8)
    elif ENCODING == "uint8":
        tile = _load_columns(codes, start, row_length, BLOCK_K).to(tl.int32)
    elif ENCODING == "8-bit":
        tile = _load_columns(codes, start, row_length, BLOCK_K)
        if tile.dtype != DTYPE:
            tile = widen(tile, DTYPE)
    else:
        tile = _decode_e2m1(_unpack_nibbles(_load_columns(codes, start // 2, row_length, BLOCK_K // 2), 2))
    if zeros is not None:
        tile -= tl.load(zeros + rows * groups + start // group_width).to(tl.int32)[:, None]
    if tile_scales is not None:
        WIDTH: tl.constexpr = 32 if ENCODING == "mxfp4" else 16
        stored = _load_columns(tile_scales + rows[:, None] * groups, start // WIDTH, groups, BLOCK_K // WIDTH)
        blocks = tl.reshape(tile, (tile.shape[0], BLOCK_K // WIDTH, WIDTH))
        tile = tl.reshape(blocks * decode_scales(stored, ENCODING)[:, :, None], (tile.shape[0], BLOCK_K))
    return tile.to(DTYPE)


@triton.jit
def decode_scales(scales: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Convert scales to float32. An E8M0 byte is float32's exponent, except that 0 is 2^-127 and 255 is NaN."""
    if ENCODING == "mxfp4":
        bits = scales.to(tl.int32) << 23 | tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
        scales = bits.to(tl.float32, bitcast=True)
    elif ENCODING == "nvfp4":
        scales = decode_fp8(scales).to(tl.float32)
    return scales


@triton.jit
def _load_columns(rows: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, COUNT)
    return tl.load(rows + columns[None, :], mask=(columns < end)[None, :], other=0.0)


@triton.jit
def _unpack_nibbles(packed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Spread the `COUNT` nibbles of each element along its row, with the lowest first."""
    nibbles = (packed.to(tl.int32)[:, :, None] >> (4 * tl.arange(0, COUNT))[None, None, :]) & 15
    return tl.reshape(nibbles, (packed.shape[0], packed.shape[1] * COUNT))


@triton.jit
def _decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """Decode to float32 by moving the bits into float16's fields, where the number is 2^14 times too small."""
    bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
