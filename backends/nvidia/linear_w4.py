"""The mixed-input GEMM (W4A16 or W4A8) on plain 4-bit weights, which are dequantized a tile at a time in registers."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Gemm, Plan
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize

from .gather_columns import gather_columns
from .kernel import Kernel
from .quantize import quantize
from .tiles import Tiles, float32_precision, locate_tile, store_tile


def linear_w4(plan: Plan, call: Call[Gemm], operands: LinearW4A16, out: Tensor) -> None:
    x, token_scales, weight, bias = operands.input, None, operands.weight.stored, operands.bias
    if operands.weight.order is not None:
        x = gather_columns(plan, x, operands.weight.order)
    if operands.activation:
        x, token_scales = Quantize(x).plan(plan, call, quantize)
    tiles = choose_tiles(call, x.dtype, weight.group_width).fitted(call.device)
    _linear_w4.plan(
        plan,
        tiles.programs(out),
        *(x, token_scales, weight.codes, weight.scales, weight.zeros, bias, out, *out.shape, x.shape[1], x.stride()),
        *(weight.codes.shape[1], weight.scales.shape[1], weight.group_width, 0 if bias is None else bias.stride(0)),
        STEP=math.gcd(tiles.k, weight.group_width),
        PRECISION=float32_precision(call.device),
        **tiles.settings(),
    )


def choose_tiles(call: Call[Gemm], dtype: torch.dtype, group_width: int) -> Tiles:
    """Choose tiles whose K divides the group size, so that each row of a tile has one scale and one zero point.

    int8 tensor cores take no fewer than 32 columns, so with groups of 16, 48 and so on half of a tile is masked.
    """
    k = min(group_width & -group_width, 32 if dtype == torch.float32 else 128)
    k = max(k, 32) if dtype == torch.int8 else k
    if call.rows <= 32:
        return Tiles(max(call.rows, 16), 32, k, warps=2, stages=4)
    return Tiles(64, 64, k, warps=4, stages=3) if call.rows <= 256 else Tiles(128, 128, min(k, 64), warps=8, stages=3)


@Kernel
@triton.jit(
    do_not_specialize=["m", "groups", "group_width", "bias_stride"],
    do_not_specialize_on_alignment=["token_scales", "scales", "zeros", "bias"],
)
def _linear_w4(
    x: tl.tensor,
    token_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride: tl.tuple,
    words_per_row: tl.tensor,
    groups: tl.tensor,
    group_width: tl.tensor,
    bias_stride: tl.tensor,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The operands are swapped, as tensor cores take only their A operand from registers. So `acc` is [N, M]."""
    row_tile, outputs = locate_tile(n, BLOCK_N)
    tokens, rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.minimum(outputs, n - 1)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, k, STEP):
        columns, words = start + tl.arange(0, BLOCK_K), start // 8 + tl.arange(0, BLOCK_K // 8)
        offsets = columns.to(tl.int64)[:, None] * x_stride[1] + tokens[None, :] * x_stride[0]
        k_mask = (columns < k) & (tl.arange(0, BLOCK_K) < STEP)
        x_tile = tl.load(x + offsets, mask=k_mask[:, None] & (tokens < m)[None, :], other=0)
        packed = tl.load(codes + rows[:, None] * words_per_row + words[None, :], mask=(words < words_per_row)[None, :])
        nibbles = tl.reshape((packed[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15, (BLOCK_N, BLOCK_K))
        group = rows * groups + start // group_width
        # Small integers are exact in every dtype, and the scale multiplies float32 sums, so no weight is rounded.
        w_tile = (nibbles - tl.load(zeros + group).to(tl.int32)[:, None]).to(x_tile.dtype)
        if token_scales is None:
            partial = tl.dot(w_tile, x_tile, input_precision=PRECISION)
        else:
            partial = tl.dot(w_tile, x_tile, out_dtype=tl.int32).to(tl.float32)
        acc += partial * tl.load(scales + group)[:, None]
    if token_scales is not None:
        acc *= tl.load(token_scales + tokens, mask=tokens < m)[None, :]
    store_tile(acc, out, bias, bias_stride, tokens[None, :], outputs[:, None], m, n)
