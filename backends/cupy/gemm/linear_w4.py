"""Chooses between the two kernels for 4-bit weights, and launches linear_w4.cu, the one that takes anything."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Call
from infiniops.device import Device
from infiniops.ops.linear_w4 import LinearW4A16

from ..elementwise.gather_columns import gather_columns
from ..elementwise.quantize import quantize
from ..jit.kernel import copy_bytes, tile_bytes, view
from .fragment_layout import stage_groups
from .hopper import linear_w4 as hopper
from .multistage import WARP_K, Product, Tiling
from .w4_tilings import choose_tilings, general_tiling

_MOST_GATHERED_ROWS, _MOST_GATHERED_BYTES = 4, 32 * 1024


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    if (order := operands.weight.order) is not None and not _gathers_itself(call, operands, order):
        operands = replace(operands, input=gather_columns(call, operands.input, order), weight=operands.weight.stored)
    gathering = operands.weight.order is not None
    tokens, token_scales = (operands.input, None) if gathering else operands.tokens(call, quantize)
    factors = hopper.Factors(tokens, token_scales, operands.weight, operands.bias)
    tilings = choose_tilings(call, len(out), gathering)
    if isinstance(tiling := tilings[0], Tiling):
        _launch(call.device, factors, out, tiling)
    elif hopper.serves(tokens, operands.weight, out):
        wgmma = [each for each in tilings if not isinstance(each, Tiling)]
        hopper.launch(call.device, factors, out, wgmma)
    else:
        _launch(call.device, factors, out, general_tiling(call))


def _gathers_itself(call: Call, operands: LinearW4A16, order: Tensor) -> bool:
    x = operands.input
    few = call.rows <= _MOST_GATHERED_ROWS and 0 < call.rows * x.shape[1] * x.element_size() <= _MOST_GATHERED_BYTES
    return few and not operands.activation and copy_bytes(x) == copy_bytes(order) == 16


def _launch(device: Device, factors: hopper.Factors, out: Tensor, tiling: Tiling) -> None:
    tokens, token_scales, weight, bias = factors
    order, weight, resident = weight.order, weight.stored, 0 if weight.order is None else tokens.shape[1]
    plain, dtypes = weight.layout == PLAIN, (tokens.dtype, out.dtype, (out if bias is None else bias).dtype)
    copies = copy_bytes(tokens), copy_bytes(weight.codes)
    product = _product(device, tiling, plain, weight.group_width, resident, *dtypes, *copies)
    groups = weight.scales.shape[1] // (1 if plain else 16)
    weights = *view(weight.codes), *view(weight.scales), *view(weight.zeros), groups
    product.launch((*view(tokens), view(token_scales)[0], *view(order, 2), *weights), out, bias, weight.shape[1])


@cache
def _product(
    device: Device,
    tiling: Tiling,
    plain: bool,
    group_width: int,
    resident_columns: int,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    token_copy: int,
    weight_copy: int,
) -> Product:
    def shared_bytes(tiling: Tiling) -> int:
        """The size of `Shared` in linear_w4.cu, with a stage's from w4_layouts.cuh and w4_tokens.cuh."""
        k = tiling.stage_k
        groups = stage_groups(k, group_width, k if tiling.cluster == 1 else WARP_K)
        packed = sum(tile_bytes(tiling.outputs // 16, 16 * row) for row in (k // 2, 4 * groups, groups))
        weights = tile_bytes(tiling.outputs, k // 2) if plain else packed
        tokens = tile_bytes(tiling.tokens, k * token.itemsize) + (4 * k if resident_columns else 0)
        resident = tile_bytes(1, tiling.tokens * resident_columns * token.itemsize + 1)
        return tiling.workspace_bytes(weights + tokens) + resident

    return Product(
        "linear_w4",
        device,
        tiling,
        shared_bytes,
        Weights="struct PlainWeights" if plain else "struct FragmentWeights",
        TokenSource="struct GatheredTokens" if resident_columns else "struct StreamedTokens",
        INPUT_COLUMNS=resident_columns,
        In=token,
        Partial=torch.int32 if token == torch.int8 else torch.float32,
        Out=out,
        Bias=bias,
        GROUP_WIDTH=group_width,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
