"""The tiled int8 or fp8 GEMM, plain or grouped, with per-token and per-channel scales or with block scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Gemm, Plan, Tunable
from infiniops.formats.block_scales import BLOCK
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.scaled_gemm import FP8_BLOCK, FP8_FAST, INT8, ScaledGemm
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.utils.arithmetic import EXACT_INT32_TERMS, ceil_div, next_power_of_two, strides

from ..codes import decode_fp8, loadable
from ..kernel import Kernel
from .tiles import PROMOTION_INTERVAL, Tiles, locate_tile, store_tile


def scaled_mm(plan: Plan, call: Call[Gemm], operands: ScaledMM | GroupedScaledMM, out: Tensor) -> None:
    gemm = ScaledGemm.of(operands)
    a, weights, vectors = gemm.tokens, gemm.weights, (gemm.bias, gemm.zero_points, gemm.sizes)
    integer, k = a.dtype == torch.int8, a.shape[1]
    a, weights = loadable(a, call.device), loadable(weights, call.device)
    tiles = TILES.choose(call, gemm.form).fitted(call.device)
    _scaled_mm.plan(
        plan,
        tiles.programs(out, gemm.groups),
        *(a, weights, gemm.token_scales, gemm.weight_scales, *vectors, out, *out.shape, k, gemm.groups),
        *(a.stride(), strides(weights, 3), *strides(gemm.token_scales, 2), *strides(gemm.weight_scales, 3)),
        *(0 if vector is None else vector.stride(0) for vector in vectors),
        MMA_ACC=tl.int32 if integer else tl.float32,
        PROMOTE=_promotes(call, gemm.form),
        BLOCK_SCALES=gemm.form == FP8_BLOCK,
        GROUP_SLOTS=next_power_of_two(gemm.groups + 2),
        **tiles.settings(),
    )


def _promotes(call: Call[Gemm], form: str) -> bool:
    """Whether partial sums are promoted to float32 along K. That two-level accumulation doubles their registers."""
    return call.problem.k > EXACT_INT32_TERMS if form == INT8 else form != FP8_FAST


def _candidates(call: Call[Gemm], form: str) -> list[Tiles]:
    """Return the candidate tiles. The first is the largest that fits the batch and still occupies most SMs."""
    rows, roomy = call.problem.rows_per_group(call.rows), call.device.shared_memory >= 160 * 1024
    if rows <= 32:
        depths = (BLOCK,) if form == FP8_BLOCK else (256, 128)
        return [Tiles(max(rows, 16), n, k, warps=4, stages=4) for n in (32, 64) for k in depths]
    choices = [Tiles(128, 256, 128, warps=8, stages=3)] if roomy and not _promotes(call, form) else []
    choices += [Tiles(128, 128, 128, warps=8, stages=3), Tiles(64, 128, 128, warps=4, stages=4 if roomy else 3)]
    choices += [Tiles(64, 64, 128, warps=4, stages=5)]

    def fills_the_gpu(tiles: Tiles) -> bool:
        return (
            tiles.m <= rows and call.rows // tiles.m * ceil_div(call.problem.n, tiles.n) >= 0.7 * call.device.sm_count
        )

    return list(dict.fromkeys([next(filter(fills_the_gpu, choices), choices[-1]), *choices]))


TILES = Tunable("nvidia.scaled_mm", _candidates)


@Kernel
@triton.jit(
    do_not_specialize=[
        *("m", "groups", "token_stride", "token_block_stride", "group_stride", "block_stride", "output_stride"),
        *("bias_stride", "zero_point_stride", "size_stride"),
    ],
    do_not_specialize_on_alignment=["scale_a", "scale_b", "bias", "zero_points", "sizes"],
)
def _scaled_mm(
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    bias: tl.tensor,
    zero_points: tl.tensor,
    sizes: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    a_stride: tl.tuple,
    b_stride: tl.tuple,  # [group, N, K]
    # The strides of scale_a.
    token_block_stride: tl.tensor,
    token_stride: tl.tensor,
    # The strides of scale_b.
    group_stride: tl.tensor,
    block_stride: tl.tensor,
    output_stride: tl.tensor,
    # The strides of the vectors.
    bias_stride: tl.tensor,
    zero_point_stride: tl.tensor,
    size_stride: tl.tensor,
    MMA_ACC: tl.constexpr,
    PROMOTE: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_tile, first_output = locate_tile(n, BLOCK_N)
    outputs = first_output + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if PROMOTE else MMA_ACC)
    if sizes is None:
        tokens, end = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), m
    else:
        group, tokens, end = _find_group(row_tile, sizes, size_stride, groups, m, GROUP_SLOTS, BLOCK_M)
        if group >= groups:
            store_tile(acc.to(tl.float32), out, None, 0, tokens[:, None], outputs[None, :], end, n)
            return
        b += group * b_stride[0]
        scale_b += group * group_stride
    columns = tl.arange(0, BLOCK_K).to(tl.int64)
    a += tokens[:, None] * a_stride[0] + columns[None, :] * a_stride[1]
    b += outputs[None, :] * b_stride[1] + columns[:, None] * b_stride[2]
    scale_a += tokens * token_stride
    scale_b += (outputs // 128 if BLOCK_SCALES else outputs) * output_stride
    for start in range(0, k, BLOCK_K):
        k_mask = tl.arange(0, BLOCK_K) < k - start
        a_tile = tl.load(a, mask=(tokens < end)[:, None] & k_mask[None, :], other=0.0)
        b_tile = tl.load(b, mask=(outputs < n)[None, :] & k_mask[:, None], other=0.0)
        if a_tile.dtype == tl.uint8:
            a_tile, b_tile = decode_fp8(a_tile), decode_fp8(b_tile)
        if not PROMOTE:
            acc = tl.dot(a_tile, b_tile, acc, out_dtype=MMA_ACC)
        elif BLOCK_SCALES:
            acc += _scale(
                tl.dot(a_tile, b_tile, max_num_imprecise_acc=PROMOTION_INTERVAL),
                scale_a,
                scale_b,
                tokens < end,
                outputs < n,
            )
            scale_a += token_block_stride
            scale_b += block_stride
        elif tl.int32 == MMA_ACC:  # Each tile's sum is exact; an int32 sum over all of K could overflow.
            partial = tl.dot(a_tile, b_tile, out_dtype=tl.int32)
            if zero_points is not None:
                zeros = tl.load(zero_points + tokens * zero_point_stride, mask=tokens < end)
                partial -= zeros[:, None] * tl.sum(b_tile.to(tl.int32), 0)[None, :]
            acc += partial.to(tl.float32)
        else:
            acc = tl.dot(a_tile, b_tile, acc, max_num_imprecise_acc=PROMOTION_INTERVAL)
        a += BLOCK_K * tl.cast(a_stride[1], tl.int64)
        b += BLOCK_K * tl.cast(b_stride[2], tl.int64)
    result = acc if BLOCK_SCALES else _scale(acc.to(tl.float32), scale_a, scale_b, tokens < end, outputs < n)
    store_tile(result, out, bias, bias_stride, tokens[:, None], outputs[None, :], end, n)


@triton.jit
def _scale(acc: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, tokens: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    return acc * tl.load(scale_a, mask=tokens)[:, None] * tl.load(scale_b, mask=outputs)[None, :]


@triton.jit
def _find_group(
    row_tile: tl.tensor,
    sizes: tl.tensor,
    size_stride: tl.tensor,
    groups: tl.tensor,
    m: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The grouped GEMM's tile scheduler: return a tile's group, its tokens, and where the group's tokens end.

    Each group starts on a new tile, and the rows after the last group count as one more. The grid allows for the most
    tiles that any sizes could need; one that is not needed gets no group, and an end of 0.
    """
    slots = tl.arange(0, SLOTS)
    counts = tl.load(sizes + slots * size_stride, mask=slots < groups, other=0).to(tl.int64)
    counts = tl.where(slots < groups, tl.minimum(tl.maximum(counts, 0), m), m)
    ends = tl.cumsum(counts, 0)
    starts, ends = tl.minimum(ends - counts, m), tl.minimum(ends, m)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    tile_ends = tl.cumsum(tiles, 0)
    group = tl.sum((tile_ends <= row_tile).to(tl.int64))
    first = tl.sum(tl.where(slots == group, starts + (row_tile - tile_ends + tiles) * BLOCK_M, 0))
    return group, first + tl.arange(0, BLOCK_M), tl.sum(tl.where(slots == group, ends, 0))
