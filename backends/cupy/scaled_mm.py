"""Launches scaled_mm.cu."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.planning import EXACT_INT32_TERMS

from .kernel import copy_bytes, tile_bytes, view
from .product import Product, Tiling


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    a, weights, bias = operands.a, operands.b.T, operands.bias
    product = _product(
        call, a.dtype, out.dtype, (out if bias is None else bias).dtype, copy_bytes(a), copy_bytes(weights)
    )
    product.launch((*view(a), *view(weights), *view(operands.scale_a), *view(operands.scale_b)), out, bias, a.shape[1])


def choose_tiling(call: Call) -> Tiling:
    if call.rows <= 8:
        return Tiling(call.rows, 1, 1, 4, 128, 4, 4)
    if call.rows <= 32:
        return Tiling(call.rows, 2, 1, 4, 128, 3, 4)
    return Tiling(64, 2, 2, 2, 128, 3, 0)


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
