"""Launches scaled_mm.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import BLOCK_SCALES, ZERO_POINTS, Call
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.planning import EXACT_INT32_TERMS, rows_per_group

from .kernel import copy_bytes, tile_bytes, view
from .product import Product, Tiling, tiles_per_sm


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    _launch(call, operands, out, operands.scale_b, operands.bias, operands.zero_point_a, None)


def grouped_scaled_mm(call: Call, operands: GroupedScaledMM, out: Tensor) -> None:
    scale_b = operands.scale_b if operands.scale_b.ndim == 3 else operands.scale_b[:, None]
    _launch(call._replace(rows=rows_per_group(call)), operands, out, scale_b, None, None, operands.m_sizes)


def _launch(
    call: Call,
    operands: ScaledMM | GroupedScaledMM,
    out: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    zero_points: Tensor | None,
    sizes: Tensor | None,
) -> None:
    a, weights, blocked = operands.a, operands.b.mT, operands.scale_a.ndim == 2
    dtypes = (a.dtype, out.dtype, (out if bias is None else bias).dtype, None if sizes is None else sizes.dtype)
    product = _product(call, *dtypes, copy_bytes(a), copy_bytes(weights))
    scales = (*view(operands.scale_a.T if blocked else operands.scale_a, 2), *view(scale_b, 3), *view(zero_points))
    groups = 0 if sizes is None else len(sizes)
    product.launch((*view(a), *view(weights, 3), *scales, *view(sizes), groups), out, bias, a.shape[1], groups)


def choose_tiling(call: Call) -> Tiling:
    tokens, tiles = call.rows, tiles_per_sm(call)
    if tokens <= 2:
        return Tiling(tokens, row_tiles=2 if tiles == 2 else 1, row_warps=1, k_warps=8, stages=4)
    if tokens <= 16:
        return Tiling(tokens, 3 if tiles == 3 else 1, row_warps=1, k_warps=8, stages=3 if tokens == 16 else 4)
    if tokens == 32:
        return Tiling(32, row_tiles=min(tiles, 2), row_warps=1, k_warps=8 if tiles <= 2 else 4, stages=3)
    if tokens == 64 and tiles <= 3:
        return Tiling(64, row_tiles=tiles, row_warps=1, k_warps=4, stages=4)
    return Tiling(64, row_tiles=2, row_warps=2, k_warps=2, stages=3)


@cache
def _product(
    call: Call,
    code: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    size: torch.dtype | None,
    token_copy: int,
    weight_copy: int,
) -> Product:
    partial = torch.int32 if code == torch.int8 else torch.float32
    adjusted = bool(call.options) or (code == torch.int8 and call.sizes[1] > EXACT_INT32_TERMS)
    return Product(
        "scaled_mm",
        call,
        choose_tiling(call),
        lambda tiling: tile_bytes(tiling.outputs + tiling.tokens, tiling.stage_k),
        Code=code,
        Partial=partial,
        Total=torch.float32 if adjusted else partial,
        Out=out,
        Bias=bias,
        Size=size or torch.int32,
        ADJUSTED=int(adjusted),
        BLOCK_SCALES=int(call.options == BLOCK_SCALES),
        ZERO_POINTS=int(call.options == ZERO_POINTS),
        GROUPED=int(size is not None),
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
