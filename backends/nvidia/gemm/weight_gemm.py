"""The GEMM by a plain `QuantizedWeight` of any format, whose codes are decoded a tile at a time in registers.

It serves `linear_w4`, `linear` and both GEMMs of `moe`. For those it gathers each expert's rows as it loads them, and
scatters the results, so that no row is moved or padded in memory.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Gemm, Plan, QuantizedWeight
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.schemes import QUANTIZED_ACTIVATIONS
from infiniops.ops.linear import Linear
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.moe import GPT_OSS_ALPHA, GPT_OSS_LIMIT
from infiniops.ops.quantize import Quantize
from infiniops.utils.arithmetic import ceil_div, strides

from ..codes import decode_fp8, loadable
from ..kernel import Kernel
from ..quantize import quantize
from .gather_columns import gather_columns
from .tiles import PROMOTION_INTERVAL, Tiles, float32_precision, locate_tile, store_tile
from .weight_tiles import decode_scales, load_weight_tile, parts_of

_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = tl.constexpr(GPT_OSS_ALPHA), tl.constexpr(GPT_OSS_LIMIT)


class Schedule(NamedTuple):
    """The work of a GEMM by a stack of experts. Pair p is place `p % top_k` of token `p // top_k`."""

    expert_ids: Tensor
    """[T, top_k]."""
    pairs: Tensor
    """int32 [T * top_k]: the pairs that are not skipped, sorted by expert."""
    row_tiles: Tensor
    """int32 [tiles, 3]: each tile's expert, and where its rows start and stop in `pairs`. A tile may be empty."""
    rows: int
    """The batch that an expert's tiles suit."""


def linear(plan: Plan, call: Call[Gemm], operands: Linear, out: Tensor) -> None:
    multiply(plan, call, operands.weight.scheme, operands.input, operands.weight, operands.bias, out)


def linear_w4(plan: Plan, call: Call[Gemm], operands: LinearW4A16, out: Tensor) -> None:
    scheme = "w4a8" if operands.activation else "w4a16"
    multiply(plan, call, scheme, operands.input, operands.weight, operands.bias, out)


def multiply(
    plan: Plan,
    call: Call,
    scheme: str,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    schedule: Schedule | None = None,
    gating: str | None = None,
) -> None:
    """Plan a linear layer of a scheme, with its gather for act-order and its quantization of `x`.

    With a `schedule`, `out` has a row for each pair, and `x` has one for each pair or for each token. With a `gating`,
    the weight has its gate rows and then its up rows, and `out` gets the gated values.
    """
    if (order := weight.tensors.get("order")) is not None:
        x = gather_columns(plan, x, order, None if schedule is None else schedule.expert_ids)
    token_scales = None
    if scheme in QUANTIZED_ACTIVATIONS:
        code, blocked = QUANTIZED_ACTIVATIONS[scheme]
        x, token_scales = Quantize(x, None, BLOCK if blocked else None, code).plan(plan, call, quantize)
    parts, n = parts_of(weight.stored, x.dtype, call.device), weight.shape[-2]
    tiles = choose_tiles(call.rows if schedule is None else schedule.rows, x.dtype, parts.longest_step)
    pairs, row_tiles = (None, None) if schedule is None else (schedule.pairs, schedule.row_tiles)
    _weight_gemm.plan(
        plan,
        (ceil_div(len(out), tiles.m) if row_tiles is None else len(row_tiles)) * ceil_div(n, tiles.n),
        *(loadable(x, call.device), token_scales, parts.codes, parts.zeros),
        *(parts.tile_scales, parts.sum_scales, parts.row_scales, bias, pairs, row_tiles, out),
        *(len(out), n, x.shape[1], x.stride(), len(out) // len(x), parts.codes.shape[-1], parts.groups),
        *(parts.group_width, *((0, 0) if bias is None else strides(bias, 2))),
        ENCODING=parts.encoding,
        SCALE_ROWS=parts.scale_rows,
        GATING=gating or "none",
        STEP=math.gcd(tiles.k, parts.longest_step),
        PRECISION=float32_precision(call.device),
        **tiles.fitted(call.device).settings(),
    )


def tile_height(rows: int) -> int:
    return max(rows, 16) if rows <= 32 else 64 if rows <= 256 else 128


def choose_tiles(rows: int, dtype: torch.dtype, longest_step: int) -> Tiles:
    """Choose tiles whose K divides the group size, so that each row of a tile has one scale and one zero point.

    int8 tensor cores take no fewer than 32 columns, so with groups of 16, 48 and so on half of a tile is masked.
    """
    m, k = tile_height(rows), min(longest_step & -longest_step, 32 if dtype == torch.float32 else 128)
    k = max(k, 32) if dtype == torch.int8 else k
    if m <= 32:
        return Tiles(m, 32, k, warps=2, stages=4)
    return Tiles(m, 64, k, warps=4, stages=3) if m == 64 else Tiles(m, 128, min(k, 64), warps=8, stages=3)


@Kernel
@triton.jit(
    do_not_specialize=["m", "pairs_per_row", "groups", "group_width", "bias_expert_stride", "bias_stride"],
    do_not_specialize_on_alignment=["token_scales", "zeros", "tile_scales", "sum_scales", "row_scales", "bias"],
)
def _weight_gemm(
    x: tl.tensor,
    token_scales: tl.tensor,
    codes: tl.tensor,
    zeros: tl.tensor,
    tile_scales: tl.tensor,
    sum_scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    row_tiles: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    x_stride: tl.tuple,
    pairs_per_row: tl.tensor,
    row_length: tl.tensor,
    groups: tl.tensor,
    group_width: tl.tensor,
    bias_expert_stride: tl.tensor,
    bias_stride: tl.tensor,
    ENCODING: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GATING: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The operands are swapped, as tensor cores take only their A operand from registers. So `acc` is [N, M]."""
    row_tile, outputs = locate_tile(n, BLOCK_N)
    if row_tiles is None:
        expert, targets = 0, row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens = targets
    else:
        first, stop = tl.load(row_tiles + 3 * row_tile + 1), tl.load(row_tiles + 3 * row_tile + 2)
        if first >= stop:
            return
        expert, places = tl.load(row_tiles + 3 * row_tile).to(tl.int64), first + tl.arange(0, BLOCK_M)
        own = tl.where(places < stop, tl.load(pairs + places, mask=places < stop), m)
        targets, tokens = own.to(tl.int64), (own // pairs_per_row).to(tl.int64)
    live, rows = targets < m, tl.minimum(outputs, n - 1)
    if GATING != "none":  # The tile alternates gate rows and up rows, so that it holds both of each gated value.
        rows = rows // 2 + rows % 2 * (n // 2)
    stack_rows, scale_rows = expert * n + rows, expert * tl.cdiv(n, SCALE_ROWS) + rows // SCALE_ROWS
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, k, STEP):
        columns = start + tl.arange(0, BLOCK_K)
        offsets = columns.to(tl.int64)[:, None] * x_stride[1] + tokens[None, :] * x_stride[0]
        k_mask = (columns < k) & (tl.arange(0, BLOCK_K) < STEP)
        x_tile = tl.load(x + offsets, mask=k_mask[:, None] & live[None, :], other=0.0)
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
        else:
            partial = _add_products(tl.full(acc.shape, 0, tl.float32), w_tile, x_tile, PRECISION)
            if SCALE_ROWS > 1:  # With block scales, the tokens too have a scale for each group.
                partial *= tl.load(token_scales + tokens * groups + start // group_width, mask=live)[None, :]
            scales = tl.load(sum_scales + scale_rows * groups + start // group_width)
            acc += partial * decode_scales(scales, ENCODING)[:, None]
    if token_scales is not None and SCALE_ROWS == 1:
        acc *= tl.load(token_scales + tokens, mask=live)[None, :]
    if row_scales is not None:
        acc *= tl.load(row_scales + stack_rows)[:, None]
    if bias is not None:
        acc += tl.load(bias + expert * bias_expert_stride + rows * bias_stride).to(tl.float32)[:, None]
    if GATING == "none":
        store_tile(acc, out, None, 0, targets[None, :], outputs[:, None], m, n)
    else:
        gate, up = tl.split(tl.reshape(tl.trans(acc), (BLOCK_M, BLOCK_N // 2, 2)))
        halved = tl.min(outputs) // 2 + tl.arange(0, BLOCK_N // 2)
        store_tile(_gated(gate, up, GATING), out, None, 0, targets[:, None], halved[None, :], m, n // 2)


@triton.jit
def _add_products(acc: tl.tensor, w_tile: tl.tensor, x_tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if x_tile.dtype == tl.int8:  # Each tile's sum is exact; an int32 sum over all of K could overflow.
        acc += tl.dot(w_tile, x_tile, out_dtype=tl.int32).to(tl.float32)
    elif x_tile.dtype == tl.float8e4nv:
        acc = tl.dot(w_tile, x_tile, acc, max_num_imprecise_acc=PROMOTION_INTERVAL)
    else:
        acc = tl.dot(w_tile, x_tile, acc, input_precision=PRECISION)
    return acc


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    """Each activation is `gate * sigmoid(...)`. The clamps use `where`, because `minimum` would drop a NaN."""
    if GATING == "gpt_oss":
        gate = tl.where(gate > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT, gate)
        up = tl.where(up > _GPT_OSS_LIMIT, _GPT_OSS_LIMIT, tl.where(up < -_GPT_OSS_LIMIT, -_GPT_OSS_LIMIT, up)) + 1
        logit = _GPT_OSS_ALPHA * gate
    elif GATING == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    else:
        logit = gate
    return gate * tl.sigmoid(logit) * up
