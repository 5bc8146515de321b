"""Chooses between the two kernels for 4-bit weights, and launches linear_w4.cu, the one that takes anything."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from infiniops.backend import INT8_ACTIVATIONS, PLAIN, Call
from infiniops.device import Device
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.tuning import Tunable
from infiniops.w4_weight import W4Weight

from .fragment_layout import stage_groups
from .gather_columns import gather_columns
from .hopper import linear_w4 as hopper
from .hopper.linear_w4 import W4Tiling, ranked_tilings
from .kernel import copy_bytes, tile_bytes, view
from .product import Product, Tiling, tiles_per_sm, variations
from .quantize import quantize


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    weight, bias = operands.weight.stored, operands.bias
    if (order := operands.weight.order) is not None:
        operands = replace(operands, input=gather_columns(call, operands.input, order), weight=weight)
    tokens, token_scales = operands.tokens(call, quantize)
    tiling = TILINGS.choose(call, "w4a8" if operands.activation else "w4")
    if isinstance(tiling, Tiling):
        _launch(call.device, tokens, token_scales, weight, bias, out, tiling)
    elif hopper.serves(tokens, weight, out):
        hopper.launch(call.device, tokens, token_scales, weight, bias, out, tiling)
    else:
        _launch(call.device, tokens, token_scales, weight, bias, out, _general_tiling(call))


def _candidates(call: Call, form: str) -> list[Tiling | W4Tiling]:
    general = variations(_general_tiling(call))
    if not call.device.has_wgmma or call.layout == PLAIN or call.dtype == torch.float32:
        return [*general]
    wgmma = ranked_tilings(call, 1 if call.options >= INT8_ACTIVATIONS else 2)
    return [*general, *wgmma[:4]] if call.rows <= 16 else [*wgmma]


TILINGS = Tunable("cupy.linear_w4", _candidates)


def _general_tiling(call: Call) -> Tiling:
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


def _launch(
    device: Device,
    tokens: Tensor,
    token_scales: Tensor | None,
    weight: W4Weight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
) -> None:
    plain, dtypes = weight.layout == PLAIN, (tokens.dtype, out.dtype, (out if bias is None else bias).dtype)
    product = _product(device, tiling, plain, weight.group_width, *dtypes, copy_bytes(tokens), copy_bytes(weight.codes))
    groups = weight.scales.shape[1] // (1 if plain else 16)
    weights = *view(weight.codes), *view(weight.scales), *view(weight.zeros), groups
    product.launch((*view(tokens), view(token_scales)[0], *weights), out, bias, tokens.shape[1])


@cache
def _product(
    device: Device,
    tiling: Tiling,
    plain: bool,
    group_width: int,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    token_copy: int,
    weight_copy: int,
) -> Product:
    def stage_bytes(tiling: Tiling) -> int:
        """The size of a `Stage` in linear_w4.cu, with its weights' from w4_layouts.cuh."""
        tokens = tile_bytes(tiling.tokens, tiling.stage_k * token.itemsize)
        if plain:
            return tokens + tile_bytes(tiling.outputs, tiling.stage_k // 2)
        groups = stage_groups(tiling.stage_k, group_width)
        return tokens + sum(
            tile_bytes(tiling.outputs // 16, 16 * row) for row in (tiling.stage_k // 2, 4 * groups, groups)
        )

    return Product(
        "linear_w4",
        device,
        tiling,
        stage_bytes,
        Weights="struct PlainWeights" if plain else "struct FragmentWeights",
        In=token,
        Partial=torch.int32 if token == torch.int8 else torch.float32,
        Out=out,
        Bias=bias,
        GROUP_WIDTH=group_width,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
