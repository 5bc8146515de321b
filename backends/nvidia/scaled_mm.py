"""The product of two int8 or fp8 matrices, with a scale for each row and each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.planning import EXACT_INT32_TERMS, ceil_div

from .product import Tiles, locate_tile, store_tile


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    a, b, bias = operands.a, operands.b, operands.bias
    k, integer = a.shape[1], a.dtype == torch.int8
    promote = k > EXACT_INT32_TERMS if integer else not operands.fast_accum
    tiles = choose_tiles(call, promote)
    _scaled_mm[tiles.grid(out)](
        *(a, b, operands.scale_a, operands.scale_b, bias, out, *out.shape, k, a.stride(), b.stride()),
        *(operands.scale_a.stride(0), operands.scale_b.stride(0), 0 if bias is None else bias.stride(0)),
        PRODUCT=tl.int32 if integer else tl.float32,
        PROMOTE=promote,
        **tiles.settings(),
    )


def choose_tiles(call: Call, promote: bool) -> Tiles:
    """The largest tile that still gives most SMs one. Promotion doubles the registers that a tile needs."""
    roomy = call.device.shared_memory >= 160 * 1024
    if call.rows <= 32:
        return Tiles(max(call.rows, 16), 32, 256, warps=4, stages=4)
    choices = [Tiles(128, 256, 128, warps=8, stages=3)] if roomy and not promote else []
    choices += [Tiles(128, 128, 128, warps=8, stages=3), Tiles(64, 128, 128, warps=4, stages=4 if roomy else 3)]
    for tiles in choices:
        if (
            tiles.m <= call.rows
            and call.rows // tiles.m * ceil_div(call.sizes[0], tiles.n) >= 0.7 * call.device.sm_count
        ):
            return tiles
    return Tiles(64, 64, 128, warps=4, stages=5)


@triton.jit(
    do_not_specialize=["m", "scale_a_stride", "scale_b_stride", "bias_stride"],
    do_not_specialize_on_alignment=["scale_a", "scale_b", "bias"],
)
def _scaled_mm(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_stride: tl.tuple,
    b_stride: tl.tuple,
    scale_a_stride: tl.tensor,
    scale_b_stride: tl.tensor,
    bias_stride: tl.tensor,
    PRODUCT: tl.constexpr,
    PROMOTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tokens, outputs = locate_tile(m, n, BLOCK_M, BLOCK_N)
    columns = tl.arange(0, BLOCK_K).to(tl.int64)
    a += tokens[:, None] * a_stride[0] + columns[None, :] * a_stride[1]
    b += outputs[None, :] * b_stride[1] + columns[:, None] * b_stride[0]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if PROMOTE else PRODUCT)
    for start in range(0, k, BLOCK_K):
        live = tl.arange(0, BLOCK_K) < k - start
        a_tile = tl.load(a, mask=(tokens < m)[:, None] & live[None, :], other=0.0)
        b_tile = tl.load(b, mask=(outputs < n)[None, :] & live[:, None], other=0.0)
        if not PROMOTE:
            sums = tl.dot(a_tile, b_tile, sums, out_dtype=PRODUCT)
        elif tl.int32 == PRODUCT:  # An int32 sum over all of K could overflow.
            sums += tl.dot(a_tile, b_tile, out_dtype=tl.int32).to(tl.float32)
        else:  # Hopper's fp8 accumulator keeps about 14 bits: move its sums to float32 often.
            sums = tl.dot(a_tile, b_tile, sums, max_num_imprecise_acc=64)
        a += BLOCK_K * tl.cast(a_stride[1], tl.int64)
        b += BLOCK_K * tl.cast(b_stride[0], tl.int64)
    token_scales = tl.load(scale_a + tokens * scale_a_stride, mask=tokens < m)
    output_scales = tl.load(scale_b + outputs * scale_b_stride, mask=outputs < n)
    scaled = sums.to(tl.float32) * token_scales[:, None] * output_scales[None, :]
    store_tile(scaled, out, bias, bias_stride, tokens[:, None], outputs[None, :], m, n)
