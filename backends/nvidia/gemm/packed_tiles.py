"""Decoding a weight in the packed layout, two 16-bit numbers at a time and with no conversion instruction.

The joins, reshapes and transposes here only say which element each bit field is. On NVIDIA's GPUs the compiler carries
the MMA's register layout back through them to the loads, so they move no data. That holds only for a tile that is made
of loads and constants alone, and reshaped last: one `arange` or scalar argument in it sends it through shared memory.
A load of bytes would make the compiler choose a register layout that the words do not suit.
"""

import triton
import triton.language as tl

from .pairs import halves, mask_or, multiply, subtract


@triton.jit
def decode_codes(
    words: tl.tensor,
    ENCODING: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
    SLICES: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Decode [tiles, words] to [slices, rows, runs, `RUN`] in the 16-bit dtype `HALF`.

    Integers come with an offset, which is also that of `load_zeros`. The columns stay in runs until they are scaled.
    """
    TILES: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = words.shape[1] // 64 // SLICES
    RIGHTS: tl.constexpr = 1 if ENCODING == "uint8" or ENCODING == "8-bit" else 2
    if RIGHTS == 1:
        values = _decode_two(words, 0, ENCODING, 8, HALF, PTX)
    else:
        values = tl.join(_decode_two(words, 0, ENCODING, 4, HALF, PTX), _decode_two(words, 8, ENCODING, 4, HALF, PTX))
    values = tl.reshape(values, (TILES, SLICES, BLOCKS, 8, 8, 2, 2, RIGHTS))  # The last four: pair, odd, lower, right.
    values = tl.permute(values, (1, 0, 6, 3, 2, 7, 4, 5))
    return tl.reshape(values, (SLICES, 16 * TILES, 16 * BLOCKS * RIGHTS // RUN, RUN))


@triton.jit
def load_zeros(
    zeros: tl.tensor, groups: tl.tensor, mask: tl.tensor, ENCODING: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Load `groups` [count] of each tile, to which `zeros` [tiles] points, as [tiles, count, quad, lower]."""
    places, odd = (groups >> 1) + 1, (groups & 1) == 1  # Masks choose the group, as a shift by `odd` would move data.
    words = _load_words(zeros, places, mask & ~odd) | _load_words(zeros, places, mask & odd) >> 8
    return _decode_pair(words, 0, ENCODING, 4 if ENCODING == "uint4" else 8, HALF, PTX)


@triton.jit
def load_scales(
    scales: tl.tensor, groups: tl.tensor, mask: tl.tensor, ENCODING: tl.constexpr, HALF: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """As `load_zeros`, in a dtype that holds the scales exactly. In FP4 each of `groups` stands for two."""
    if ENCODING == "mxfp4":
        words = _load_words(scales, groups + 1, mask)
        values = _decode_two(words, 0, "e8m0", 8, tl.bfloat16, PTX).permute(0, 1, 4, 2, 3)
    elif ENCODING == "nvfp4":
        values = _decode_two(_load_words(scales, groups + 1, mask), 0, "8-bit", 8, HALF, PTX).permute(0, 1, 4, 2, 3)
    else:
        pointers = scales[:, None, None] + (16 * groups[:, None] + tl.arange(0, 16))[None, :, :]
        values = tl.load(pointers, mask=mask[None, :, None], other=0.0)
    return tl.reshape(values, (scales.shape[0], values.numel // (16 * scales.shape[0]), 8, 2))


@triton.jit
def load_units(first_words: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Return [tiles, 1, quad, lower]: a power of two for each row, in units of which its weights just fit float16.

    `first_words` points to each tile's zero points, or to its MXFP4 scales.
    """
    HEADROOM: tl.constexpr = 13 if ENCODING == "mxfp4" else 11 if ENCODING == "uint4" else 7
    words = tl.load(first_words[:, None, None] + tl.arange(0, 8))
    exponents = tl.join(words >> 8 & 255, words >> 24 & 255)
    return (tl.maximum(exponents - HEADROOM, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def by_row(values: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """Arrange [tiles, groups, quad, lower] as [slices, rows, groups of a slice, 1], which broadcasts to a tile."""
    TILES: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1] // SLICES
    values = tl.permute(tl.reshape(values, (TILES, SLICES, GROUPS, 8, 2)), (1, 0, 4, 3, 2))
    return tl.reshape(values, (SLICES, 16 * TILES, GROUPS, 1))


@triton.jit
def _load_words(tiles: tl.tensor, groups: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = tiles[:, None, None] + (8 * groups[:, None] + tl.arange(0, 8))[None, :, :]
    return tl.load(pointers, mask=mask[None, :, None], other=0)


@triton.jit
def _decode_two(
    words: tl.tensor,
    PLACE: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Decode the pair at `PLACE` and the one above it, as [..., half, pair]."""
    return tl.join(
        _decode_pair(words, PLACE, ENCODING, BITS, HALF, PTX),
        _decode_pair(words, PLACE + BITS, ENCODING, BITS, HALF, PTX),
    )


@triton.jit
def _decode_pair(
    words: tl.tensor,
    PLACE: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Decode the field that begins at bit `PLACE` of each half of each word, as [..., half]."""
    words = words.to(tl.uint32, bitcast=True)
    BF16: tl.constexpr = tl.bfloat16 == HALF
    # The magic number's last place is 1: it is 128 in bfloat16 and 1024 in float16.
    magic = tl.full(words.shape, 0x43004300 if BF16 else 0x64006400, tl.uint32)
    if ENCODING == "uint8" and BF16:  # Only 7 bits fit. The eighth, inverted, turns a second 128 into 256.
        low = mask_or(words >> PLACE, 0x007F007F, magic, PTX)
        high = mask_or((words ^ 0x80808080) >> PLACE, 0x00800080, magic, PTX)
        values = subtract(halves(low, HALF), halves(high, HALF), PTX)
    elif ENCODING == "uint4" or ENCODING == "uint8":
        values = halves(mask_or(words >> PLACE, 0x00010001 * (2**BITS - 1), magic, PTX), HALF)
    elif ENCODING == "e8m0":  # A byte is bfloat16's exponent, but 0 is 2^-127 and 255 is NaN. Both need one more bit.
        exponents = words >> PLACE & 0x00FF00FF
        extreme = (exponents + 0x00010001 & 0x00FE00FE) + 0x00FF00FF & 0x01000100 ^ 0x01000100
        values = halves(exponents << 7 | extreme >> 2, HALF)
    else:  # Move a small float's fields into those of `HALF`, and correct the exponent's bias with a product.
        EXPONENT: tl.constexpr = 4 if BITS == 8 else 2
        WIDER: tl.constexpr = (8 if BF16 else 5) - EXPONENT
        LAST: tl.constexpr = 0x00010001 << (16 - BITS - WIDER)
        top = words << (16 - BITS - PLACE)
        magnitudes = top >> WIDER & LAST * (2 ** (BITS - 1) - 1)
        if BITS == 8:  # Only NaN, whose bits are all ones, carries when 1 is added. The carry fills the exponent.
            magnitudes += (magnitudes + LAST & LAST << 7) * (2**WIDER - 1)
        BIAS: tl.constexpr = (127 if BF16 else 15) - (2 ** (EXPONENT - 1) - 1)
        values = halves(mask_or(top, 0x80008000, magnitudes, PTX), HALF)
        values = multiply(values, tl.full(values.shape, 2.0**BIAS, HALF), PTX)
    return values
