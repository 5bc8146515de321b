"""Launches scaled_mm.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.planning import EXACT_INT32_TERMS

from .kernel import copy_bytes, tile_bytes, view
from .product import Product, Tiling, tiles_per_sm


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    a, weights, bias = operands.a, operands.b.T, operands.bias
    product = _product(
        call, a.dtype, out.dtype, (out if bias is None else bias).dtype, copy_bytes(a), copy_bytes(weights)
    )
    product.launch((*view(a), *view(weights), *view(operands.scale_a), *view(operands.scale_b)), out, bias, a.shape[1])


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
    call: Call, code: torch.dtype, out: torch.dtype, bias: torch.dtype, token_copy: int, weight_copy: int
) -> Product:
    return Product(
        "scaled_mm",
        call,
        choose_tiling(call),
        lambda tiling: tile_bytes(tiling.outputs + tiling.tokens, tiling.stage_k),
        Code=code,
        Accumulator=torch.int32 if code == torch.int8 and call.sizes[1] <= EXACT_INT32_TERMS else torch.float32,
        Out=out,
        Bias=bias,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
