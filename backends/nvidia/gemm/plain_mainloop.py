"""The GEMM's loop along K for a plain weight."""

import triton
import triton.language as tl

from ..codes import decode_fp8
from .plain_tiles import decode_scales, load_weight_tile
from .tiles import PROMOTION_INTERVAL, finish_step


@triton.jit
def plain_sums(
    x: tl.tensor,
    x_stride: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    zeros: tl.tensor,
    tile_scales: tl.tensor,
    sum_scales: tl.tensor,
    row_length: tl.tensor,
    groups: tl.tensor,
    group_width: tl.tensor,
    stack_rows: tl.tensor,
    scale_rows: tl.tensor,
    block_scales: tl.tensor,
    k: tl.tensor,
    ENCODING: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    WGMMA: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the float32 sums [N, M]. `block_scales` points to each token's scales, if it has one for each group."""
    acc = tl.zeros((stack_rows.shape[0], live.shape[0]), tl.float32)
    for start in range(0, k, STEP):
        columns = start + tl.arange(0, BLOCK_K)
        pointers = x[None, :] + columns.to(tl.int64)[:, None] * x_stride
        k_mask = (columns < k) & (tl.arange(0, BLOCK_K) < STEP)
        x_tile = tl.load(pointers, mask=k_mask[:, None] & live[None, :], other=0.0)
        if x_tile.dtype == tl.uint8:
            x_tile = decode_fp8(x_tile)
        w_tile = load_weight_tile(
            codes,
            zeros,
            tile_scales,
            stack_rows,
            start,
            row_length,
            groups,
            group_width,
            ENCODING,
            x_tile.dtype,
            BLOCK_K,
        )
        if sum_scales is None:
            acc = _add_products(acc, w_tile, x_tile, PRECISION)
            finish_step(WGMMA)
        else:
            partial = _add_products(tl.full(acc.shape, 0, tl.float32), w_tile, x_tile, PRECISION)
            if block_scales is not None:
                partial *= tl.load(block_scales + start // group_width, mask=live)[None, :]
            scales = tl.load(sum_scales + scale_rows * groups + start // group_width)
            acc += partial * decode_scales(scales, ENCODING)[:, None]
    return acc


@triton.jit
def _add_products(acc: tl.tensor, w_tile: tl.tensor, x_tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if x_tile.dtype == tl.int8:  # Each tile's sum is exact; an int32 sum over all of K could overflow.
        acc += tl.dot(w_tile, x_tile, out_dtype=tl.int32).to(tl.float32)
    elif x_tile.dtype == tl.float8e4nv:
        acc = tl.dot(w_tile, x_tile, acc, max_num_imprecise_acc=PROMOTION_INTERVAL)
    else:
        acc = tl.dot(w_tile, x_tile, acc, input_precision=PRECISION)
    return acc
