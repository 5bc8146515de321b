"""The GEMM's loop along K for a packed weight.

With several slices, each warp takes its own run of every step's columns, and their sums are added at the end. That is a
split of K inside one program, which keeps a GPU busy with a few tokens and needs no second kernel.
"""

import triton
import triton.language as tl

from .packed_tiles import by_row, decode_codes, load_scales, load_units, load_zeros
from .pairs import multiply, subtract
from .tiles import finish_step


@triton.jit
def packed_sums(
    x: tl.tensor,
    x_stride: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    zeros: tl.tensor,
    scales: tl.tensor,
    row_length: tl.tensor,
    zeros_length: tl.tensor,
    scales_length: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    ENCODING: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    SCALE_K: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
    WGMMA: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return float32 [N, M]: the sums over the columns from `first` to `stop`, for these `tiles` of 16 rows.

    `GROUP_WIDTH` is None for whole rows. `SCALE_K` divides it and `BLOCK_K`. With `SCALES_SUMS` it is `BLOCK_K`, and
    the scales multiply each step's sums in place of the weights.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    WORDS: tl.constexpr = 4 if ENCODING == "uint8" or ENCODING == "8-bit" else 2  # For each column of a tile.
    RUN: tl.constexpr = SCALE_K // 2 if ENCODING == "mxfp4" or ENCODING == "nvfp4" else SCALE_K  # It has one scale.
    STEP: tl.constexpr = SLICES * BLOCK_K
    words, runs = tl.arange(0, WORDS * STEP), SCALE_K * tl.arange(0, STEP // SCALE_K)
    codes += (tiles * row_length + first.to(tl.int64) * WORDS)[:, None] + words[None, :]
    columns, acc = tl.arange(0, BLOCK_K)[:, None], tl.zeros((16 * tiles.shape[0], live.shape[0]), tl.float32)
    if SLICES > 1:  # Hopper's `wgmma` takes no batch, so one slice has no dimension for it.
        columns += BLOCK_K * tl.arange(0, SLICES)[:, None, None]
        acc = tl.zeros((SLICES, acc.shape[0], acc.shape[1]), tl.float32)
    x += (first + columns).to(tl.int64) * x_stride
    if scales is not None:
        scales += tiles * scales_length
    if zeros is not None:
        zeros += tiles * zeros_length
        if GROUP_WIDTH is None:
            offsets = load_zeros(zeros, 0 * runs, first + 0 * runs < stop, ENCODING, HALF, PTX)
    # float16 cannot hold every scale, so there they count in units of a power of two near the row's largest.
    RELATIVE: tl.constexpr = tl.float16 == DTYPE and GROUP_WIDTH is not None and not SCALES_SUMS and ENCODING != "nvfp4"
    if RELATIVE:
        units = load_units(scales if zeros is None else zeros, ENCODING)
        inverse_units = 1 / units

    # Where the loop might not run at all, ptxas makes each `wgmma` wait for the one before.
    end = tl.maximum(stop, first + 1)
    tl.assume(first < end)
    for start in tl.range(first, end, STEP, num_stages=STAGES):
        left = tl.minimum(stop - start, STEP)
        w = tl.load(codes, mask=(words < tl.cdiv(left, 32) * 32 * WORDS)[None, :], other=0)
        x_tile = tl.load(x, mask=(start + columns < stop) & live, other=0.0)
        w = decode_codes(w, ENCODING, HALF, PTX, SLICES, RUN)
        if GROUP_WIDTH is not None:
            groups = ((start + runs).to(tl.uint32) // GROUP_WIDTH).to(tl.int32)
            factors = load_scales(scales, groups, runs < left, ENCODING, HALF, PTX)
            if zeros is not None:
                offsets = load_zeros(zeros, groups, runs < left, ENCODING, HALF, PTX)
        if zeros is not None:
            w = subtract(w, by_row(offsets, SLICES), PTX)
        w = w.to(DTYPE)
        if GROUP_WIDTH is not None and not SCALES_SUMS:
            if RELATIVE:
                factors = factors.to(tl.float32) * inverse_units
                if ENCODING == "mxfp4":  # Only a block of zeros can have a larger scale, which must stay finite.
                    factors = tl.where(factors > 8192.0, 8192.0, factors)
            w = multiply(w, by_row(factors.to(DTYPE), SLICES), PTX)
        w = _as_matrices(w)
        if SCALES_SUMS:
            acc += tl.dot(w, x_tile, input_precision=PRECISION) * _as_matrices(by_row(factors, SLICES))
        else:
            acc = tl.dot(w, x_tile, acc, input_precision=PRECISION)
        finish_step(WGMMA)
        codes += WORDS * STEP
        x += STEP * tl.cast(x_stride, tl.int64)

    if SLICES > 1:
        acc = tl.sum(acc, 0)
    if RELATIVE:
        acc *= _as_matrices(by_row(units, 1))
    if GROUP_WIDTH is None and scales is not None:
        factors = load_scales(scales, tl.arange(0, 1), first + tl.arange(0, 1) < stop, ENCODING, HALF, PTX)
        acc *= _as_matrices(by_row(factors, 1))
    return acc


@triton.jit
def _as_matrices(tile: tl.tensor) -> tl.tensor:
    """Merge the runs of [slices, rows, runs, run], and drop the dimension of a single slice."""
    if tile.shape[0] == 1:
        matrices = tl.reshape(tile, (tile.shape[1], tile.shape[2] * tile.shape[3]))
    else:
        matrices = tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] * tile.shape[3]))
    return matrices
