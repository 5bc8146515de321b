"""The launcher of `linear_w4`, which chooses between Hopper's wgmma GEMM and the multistage GEMM.

The multistage kernel, gemm/linear_w4.cu, accepts any operands and is launched from here.
"""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Call, Device, Gemm, Plan
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize

from ..elementwise.gather_columns import gather_columns
from ..elementwise.quantize import quantize
from ..jit.arguments import copy_bytes, tile_bytes, view
from .fragment_layout import stage_groups
from .hopper import linear_w4 as hopper
from .multistage import WARP_K, MultistageGemm, Tiling
from .w4_tilings import choose_tilings, multistage_tiling

_MOST_GATHERED_ROWS, _MOST_GATHERED_BYTES = 4, 32 * 1024


def linear_w4(plan: Plan, call: Call[Gemm], operands: LinearW4A16, out: Tensor) -> None:
    tokens, token_scales, weight = operands.input, None, operands.weight
    if weight.order is not None and not _fuses_gather(call, operands, weight.order):
        tokens, weight = gather_columns(plan, call, tokens, weight.order), weight.stored
    if operands.activation:
        tokens, token_scales = Quantize(tokens).plan(plan, call, quantize)
    gemm = hopper.W4Gemm(tokens, token_scales, weight, operands.bias)
    tilings = choose_tilings(call, len(out), gathering=weight.order is not None)
    if isinstance(tiling := tilings[0], Tiling):
        _plan_multistage(plan, call.device, gemm, out, tiling)
    elif hopper.supports(tokens, weight, out):
        hopper.plan_gemm(plan, call.device, gemm, out, [each for each in tilings if not isinstance(each, Tiling)])
    else:
        _plan_multistage(plan, call.device, gemm, out, multistage_tiling(call))


def _fuses_gather(call: Call[Gemm], operands: LinearW4A16, order: Tensor) -> bool:
    """Whether the GEMM can apply the act-order permutation itself, with all the tokens in shared memory."""
    x = operands.input
    few = call.rows <= _MOST_GATHERED_ROWS and 0 < call.rows * x.shape[1] * x.element_size() <= _MOST_GATHERED_BYTES
    return few and not operands.activation and copy_bytes(x) == copy_bytes(order) == 16


def _plan_multistage(plan: Plan, device: Device, gemm: hopper.W4Gemm, out: Tensor, tiling: Tiling) -> None:
    tokens, token_scales, weight, bias = gemm
    order, weight, resident = weight.order, weight.stored, 0 if weight.order is None else tokens.shape[1]
    plain, dtypes = weight.layout == PLAIN, (tokens.dtype, out.dtype, (out if bias is None else bias).dtype)
    copies = copy_bytes(tokens), copy_bytes(weight.codes)
    kernel = _kernel(device, tiling, plain, weight.group_width, resident, *dtypes, *copies)
    groups = weight.scales.shape[1] // (1 if plain else 16)
    weights = *view(weight.codes), *view(weight.scales), *view(weight.zeros), groups
    kernel.plan(plan, (*view(tokens), token_scales, *view(order, 2), *weights), out, bias, weight.shape[1])


@cache
def _kernel(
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
) -> MultistageGemm:
    def shared_bytes(tiling: Tiling) -> int:
        """Return the size of `SharedStorage` in linear_w4.cu. w4_layouts.cuh and w4_tokens.cuh define a stage."""
        k = tiling.stage_k
        groups = stage_groups(k, group_width, k if tiling.cluster == 1 else WARP_K)
        packed = sum(tile_bytes(tiling.outputs // 16, 16 * row) for row in (k // 2, 4 * groups, groups))
        weights = tile_bytes(tiling.outputs, k // 2) if plain else packed
        tokens = tile_bytes(tiling.tokens, k * token.itemsize) + (4 * k if resident_columns else 0)
        resident = tile_bytes(1, tiling.tokens * resident_columns * token.itemsize + 1)
        return tiling.storage_bytes(weights + tokens) + resident

    return MultistageGemm(
        "gemm/linear_w4",
        device,
        tiling,
        shared_bytes,
        Weights="struct PlainWeights" if plain else "struct FragmentWeights",
        TokenSource="struct GatheredTokens" if resident_columns else "struct StreamedTokens",
        INPUT_COLUMNS=resident_columns,
        In=token,
        MmaAccumulator=torch.int32 if token == torch.int8 else torch.float32,
        Out=out,
        Bias=bias,
        GROUP_WIDTH=group_width,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
