"""Launches linear_w4.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Call
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.tuning import Tunable

from .kernel import copy_bytes, tile_bytes, view
from .product import Product, Tiling, tiles_per_sm, variations


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x, weight, bias = operands.input, operands.weight, operands.bias
    bias_dtype, plain = (x if bias is None else bias).dtype, weight.layout == PLAIN
    tiling = TILINGS.choose(call, "w4")
    product = _product(call, tiling, plain, weight.group_width, bias_dtype, copy_bytes(x), copy_bytes(weight.codes))
    groups = weight.scales.shape[1] // (1 if plain else 16)
    product.launch(
        (*view(x), *view(weight.codes), *view(weight.scales), *view(weight.zeros), groups), out, bias, x.shape[1]
    )


def _rule(call: Call) -> Tiling:
    tokens, tiles = call.rows, tiles_per_sm(call)
    if tokens <= 2:
        return Tiling(tokens, row_tiles=1, row_warps=1, k_warps=16 if tiles == 1 else 4, stages=4)
    if tokens <= 8:
        return Tiling(tokens, min(tiles, 2), row_warps=1, k_warps=8 if tiles == 1 else 4, stages=4 if tiles <= 2 else 3)
    if tokens <= 32 and tiles * tokens <= 112:  # More would not fit in a warp's registers.
        return Tiling(tokens, row_tiles=tiles, row_warps=1, k_warps=8 if tiles <= 3 else 4, stages=3)
    if tokens <= 32:
        return Tiling(tokens, row_tiles=2, row_warps=4, k_warps=2, stages=2 if tokens == 16 else 3)
    if tokens == 64 and tiles <= 2:
        return Tiling(64, row_tiles=1, row_warps=2, k_warps=4, stages=3)
    return Tiling(64, row_tiles=2, row_warps=2, k_warps=2, stages=2)


TILINGS = Tunable("cupy.linear_w4", lambda call, form: variations(_rule(call)))


@cache
def _product(
    call: Call, tiling: Tiling, plain: bool, group_width: int, bias: torch.dtype, token_copy: int, weight_copy: int
) -> Product:
    def stage_bytes(tiling: Tiling) -> int:
        """The size of a `Stage` in linear_w4.cu, with its weights' from w4_layouts.cuh."""
        tokens = tile_bytes(tiling.tokens, tiling.stage_k * call.dtype.itemsize)
        if plain:
            return tokens + tile_bytes(tiling.outputs, tiling.stage_k // 2)
        groups = tiling.stage_k // group_width + (2 if tiling.stage_k % group_width else 0)
        return tokens + sum(
            tile_bytes(tiling.outputs // 16, 16 * row) for row in (tiling.stage_k // 2, 4 * groups, groups)
        )

    return Product(
        "linear_w4",
        call.device,
        tiling,
        stage_bytes,
        Weights="struct PlainWeights" if plain else "struct FragmentWeights",
        Out=call.dtype,
        Bias=bias,
        GROUP_WIDTH=group_width,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
