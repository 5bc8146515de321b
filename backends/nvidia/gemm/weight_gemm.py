"""The GEMM by a `QuantizedWeight` of any format, whose codes are decoded a tile at a time in registers.

It serves `linear_w4`, `linear` and both GEMMs of `moe`. For those it gathers each expert's rows as it loads them, and
scatters the results, so that no row is moved or padded in memory.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import PLAIN, Call, Gemm, Plan, QuantizedWeight
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.schemes import QUANTIZED_ACTIVATIONS
from infiniops.ops.linear import Linear
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize
from infiniops.utils.arithmetic import ceil_div, strides

from ..codes import loadable
from ..kernel import Kernel, dependent_launch, wait_for_previous
from ..quantize import quantize
from .epilogue import finish, gated
from .gather_columns import gather_columns
from .packed_mainloop import packed_sums
from .plain_mainloop import plain_sums
from .tiles import check_dot_dtype, float32_precision, locate_tile, store_tile
from .weight_parts import parts_of
from .weight_tilings import TILINGS, Form, Tiling, expert_tiling, plain_tiling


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
    x, token_scales = _quantized(plan, call, scheme, x, weight) if scheme in QUANTIZED_ACTIVATIONS else (x, None)
    check_dot_dtype(call.device, x.dtype)
    parts, (m, k), n = parts_of(weight.stored, x.dtype, call.device), (len(out), x.shape[1]), weight.shape[-2]
    packed = weight.layout != PLAIN
    if packed:
        form = Form(
            parts.encoding, x.dtype, parts.group_width if parts.has_groups(k) else None, token_scales is not None
        )
        tiling, group_width = _packed_tiling(call, Gemm(n, k), form, schedule), form.group_width
        scale_k, scales_sums = math.gcd(tiling.k, group_width or 0), form.scales_sums(tiling)
    else:
        tiling = plain_tiling(call.device, call.rows if schedule is None else schedule.rows, x.dtype, parts)
        group_width, scale_k, scales_sums = None, math.gcd(tiling.k, parts.longest_step), False
    # A packed tile cannot hold a row of the gate and its up row unless both halves begin on a multiple of 16 rows.
    two_kernels = tiling.splits > 1 or (packed and gating is not None and n % 32 != 0)
    sums = plan.workspace(out.new_empty((tiling.splits, m, n), dtype=torch.float32)) if two_kernels else out
    pairs, row_tiles = (None, None) if schedule is None else (schedule.pairs, schedule.row_tiles)
    tiles = tiling.tiles(call.device)
    _weight_gemm.plan(
        plan,
        ((ceil_div(m, tiles.m) if row_tiles is None else len(row_tiles)) * ceil_div(n, tiles.n), tiling.splits),
        *(loadable(x, call.device), token_scales, parts.codes, parts.zeros),
        *(parts.tile_scales, parts.sum_scales, parts.row_scales, bias, pairs, row_tiles, sums),
        *(m, n, k, x.stride(), m // len(x), parts.codes.shape[-1], parts.zeros_length, parts.groups),
        *(parts.group_width, *((0, 0) if bias is None else strides(bias, 2))),
        ENCODING=parts.encoding,
        PACKED=packed,
        SCALE_ROWS=parts.scale_rows,
        GATING="none" if two_kernels else gating or "none",
        GROUP_WIDTH=group_width,
        SCALE_K=scale_k,
        SCALES_SUMS=scales_sums,
        PRECISION=float32_precision(call.device),
        PTX=call.device.vendor == "nvidia",
        WGMMA=call.device.has_wgmma and tiling.slices == 1,
        SLICES=tiling.slices,
        STAGES=tiles.stages,
        **tiles.settings(),
        **dependent_launch(call.device),
    )
    if two_kernels:
        finish(plan, call.device, sums, out, gating)


def _packed_tiling(call: Call, gemm: Gemm, form: Form, schedule: Schedule | None) -> Tiling:
    if schedule is None:
        return TILINGS.choose(call._replace(problem=gemm), form)
    return expert_tiling(call, gemm, form, schedule.rows)


def _quantized(plan: Plan, call: Call, scheme: str, x: Tensor, weight: Any) -> tuple[Tensor, Tensor]:
    """Plan the tokens' codes and scales.

    A packed weight decodes to floats, so for it int8 codes are stored as float16, which multiplies them exactly. A step
    along K must then lie within one group. Where none can, they are float32, in which scaled weights lose nothing.
    """
    code, blocked = QUANTIZED_ACTIVATIONS[scheme]
    quantization = Quantize(x, None, BLOCK if blocked else None, code)
    if weight.layout == PLAIN:
        return quantization.plan(plan, call, quantize)
    codes = plan.workspace(x.new_empty(x.shape, dtype=torch.float32 if weight.group_width % 32 else torch.float16))
    scales = plan.workspace(x.new_empty(len(x), dtype=torch.float32))
    quantize(plan, call, quantization, codes, scales)
    return codes, scales


@Kernel
@triton.jit(
    do_not_specialize=["m", "pairs_per_row", "zeros_length", "group_width", "bias_expert_stride", "bias_stride"],
    do_not_specialize_on_alignment=["token_scales", "row_scales", "bias"],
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
    zeros_length: tl.tensor,
    groups: tl.tensor,
    group_width: tl.tensor,
    bias_expert_stride: tl.tensor,
    bias_stride: tl.tensor,
    ENCODING: tl.constexpr,
    PACKED: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GATING: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    SCALE_K: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
    PRECISION: tl.constexpr,
    PTX: tl.constexpr,
    WGMMA: tl.constexpr,
    PDL: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The operands are swapped, as tensor cores take only their A operand from registers. So `acc` is [N, M]."""
    wait_for_previous(PDL)
    row_tile, first_output = locate_tile(n, BLOCK_N)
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
    RUN: tl.constexpr = 16 if PACKED else 1  # These many rows are stored together.
    live, outputs, split = targets < m, first_output + tl.arange(0, BLOCK_N), tl.program_id(1)
    rows = _rows_of(tl.minimum(outputs, n - 1), n, GATING, RUN)
    x += tokens * x_stride[0]
    if PACKED:
        tiles = first_output // 16 + tl.arange(0, BLOCK_N // 16)
        tiles = expert * tl.cdiv(n, 16) + _rows_of(tl.minimum(tiles, tl.cdiv(n, 16) - 1), n // 16, GATING, 1)
        length = tl.cdiv(k, tl.num_programs(1) * SLICES * BLOCK_K) * (SLICES * BLOCK_K)
        acc = packed_sums(
            x,
            x_stride[1],
            live,
            codes,
            zeros,
            sum_scales if tile_scales is None else tile_scales,
            row_length,
            zeros_length,
            groups,
            tiles,
            split * length,
            tl.minimum((split + 1) * length, k),
            ENCODING,
            GROUP_WIDTH,
            SCALE_K,
            SCALES_SUMS,
            PRECISION,
            PTX,
            WGMMA,
            SLICES,
            BLOCK_K,
            STAGES,
        )
    else:
        acc = plain_sums(
            x,
            x_stride[1],
            live,
            codes,
            zeros,
            tile_scales,
            sum_scales,
            row_length,
            groups,
            group_width,
            expert * n + rows,
            expert * tl.cdiv(n, SCALE_ROWS) + rows // SCALE_ROWS,
            token_scales + tokens * groups if SCALE_ROWS > 1 else None,
            k,
            ENCODING,
            SCALE_K,
            PRECISION,
            WGMMA,
            BLOCK_K,
        )
    if token_scales is not None and SCALE_ROWS == 1:
        acc *= tl.load(token_scales + tokens, mask=live)[None, :]
    if row_scales is not None:
        acc *= tl.load(row_scales + expert * n + rows)[:, None]
    if bias is not None:
        biases = tl.load(bias + expert * bias_expert_stride + rows * bias_stride).to(tl.float32)
        acc += tl.where(split == 0, biases, 0.0)[:, None]
    if GATING == "none":
        store_tile(acc, out + split.to(tl.int64) * m * n, None, 0, targets[None, :], outputs[:, None], m, n)
    else:
        both = tl.permute(tl.reshape(tl.trans(acc), (BLOCK_M, BLOCK_N // (2 * RUN), 2, RUN)), (0, 1, 3, 2))
        gate, up = tl.split(tl.reshape(both, (BLOCK_M, BLOCK_N // 2, 2)))
        halved = first_output // 2 + tl.arange(0, BLOCK_N // 2)
        store_tile(gated(gate, up, GATING), out, None, 0, targets[:, None], halved[None, :], m, n // 2)


@triton.jit
def _rows_of(outputs: tl.tensor, n: tl.tensor, GATING: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """With a gating, a tile alternates runs of gate rows and of up rows, so that it holds both of each gated value."""
    if GATING != "none":
        outputs = outputs // (2 * RUN) * RUN + outputs % RUN + outputs // RUN % 2 * (n // 2)
    return outputs
