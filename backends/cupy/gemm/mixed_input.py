"""The launchers of `linear_w4` and of `linear` for weight-only formats, which are both mixed-input GEMMs.

They choose among Hopper's wgmma kernel, its skinny GEMM, its GEMV, and the multistage kernel. The last,
gemm/mixed_input.cu, accepts any operands and is launched from here.
"""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Call, Device, Gemm, Plan
from infiniops.ops.linear import Linear
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize

from ..elementwise.gather_columns import gather_columns
from ..elementwise.quantize import quantize
from ..formats.weight_formats import KernelFormat, kernel_format, weight_tensors, weight_views
from ..gemv.gemv import plan_gemv, prepacked_weights
from ..gemv.tiling import GemvTiling
from ..jit.arguments import copy_bytes, tile_bytes, view
from .hopper import mixed_input as hopper
from .hopper import skinny
from .mixed_input_tilings import choose_tilings, multistage_tiling
from .multistage import WARP_K, MultistageGemm, Tiling

_MOST_GATHERED_ROWS, _MOST_GATHERED_BYTES = 4, 32 * 1024


def linear_w4(plan: Plan, call: Call[Gemm], operands: LinearW4A16, out: Tensor) -> None:
    linear(plan, call, operands, out, int8=operands.activation is not None)


def linear(plan: Plan, call: Call[Gemm], operands: Linear | LinearW4A16, out: Tensor, int8: bool = False) -> None:
    tokens, token_scales, weight = operands.input, None, operands.weight.stored
    order = operands.weight.tensors.get("order")
    if order is not None and (int8 or not _fuses_gather(call, tokens, order)):
        tokens, order = gather_columns(plan, call, tokens, order), None
    if int8:
        tokens, token_scales = Quantize(tokens).plan(plan, call, quantize)
    gemm = hopper.MixedInputGemm(tokens, token_scales, weight, operands.bias)
    tilings = choose_tilings(call, len(out), order is not None, weight.scheme)
    if isinstance(tiling := tilings[0], Tiling):
        _plan_multistage(plan, call.device, gemm, order, out, tiling)
    elif isinstance(tiling, GemvTiling) and copy_bytes(tokens) == 16:
        plan_gemv(plan, call, tokens, prepacked_weights(call, weight, tiling), operands.bias, out, norm=None)
    elif isinstance(tiling, skinny.SkinnyTiling):
        skinny.plan_gemm(plan, call.device, tokens, weight, operands.bias, out, tiling)
    elif isinstance(tiling, hopper.WgmmaTiling) and hopper.supports(tokens, weight, out):
        wgmma = [each for each in tilings if isinstance(each, hopper.WgmmaTiling)]
        hopper.plan_gemm(plan, call.device, gemm, out, wgmma)
    else:
        _plan_multistage(plan, call.device, gemm, order, out, multistage_tiling(call, kernel_format(weight).bits))


def _fuses_gather(call: Call[Gemm], x: Tensor, order: Tensor) -> bool:
    """Whether the GEMM can apply the act-order permutation itself, with all the tokens in shared memory."""
    few = call.rows <= _MOST_GATHERED_ROWS and 0 < call.rows * x.shape[1] * x.element_size() <= _MOST_GATHERED_BYTES
    return few and copy_bytes(x) == copy_bytes(order) == 16


def _plan_multistage(
    plan: Plan, device: Device, gemm: hopper.MixedInputGemm, order: Tensor | None, out: Tensor, tiling: Tiling
) -> None:
    tokens, token_scales, weight, bias = gemm
    resident = 0 if order is None else tokens.shape[1]
    plain, dtypes = weight.layout == PLAIN, (tokens.dtype, out.dtype, (out if bias is None else bias).dtype)
    copies = copy_bytes(tokens), copy_bytes(weight_tensors(weight).codes)
    kernel = _kernel(device, tiling, plain, kernel_format(weight), resident, *dtypes, *copies)
    kernel.plan(plan, (*view(tokens), token_scales, *view(order, 2), *weight_views(weight)), out, bias, weight.shape[1])


@cache
def _kernel(
    device: Device,
    tiling: Tiling,
    plain: bool,
    weight_format: KernelFormat,
    resident_columns: int,
    token: torch.dtype,
    out: torch.dtype,
    bias: torch.dtype,
    token_copy: int,
    weight_copy: int,
) -> MultistageGemm:
    def shared_bytes(tiling: Tiling) -> int:
        """Return the size of `SharedStorage` in mixed_input.cu."""
        k = tiling.stage_k
        weights = weight_format.stage_bytes(tiling.outputs, k, plain, k if tiling.cluster == 1 else WARP_K)
        tokens = tile_bytes(tiling.tokens, k * token.itemsize) + (4 * k if resident_columns else 0)
        resident = tile_bytes(1, tiling.tokens * resident_columns * token.itemsize + 1)
        return tiling.storage_bytes(weights + tokens) + resident

    return MultistageGemm(
        "gemm/mixed_input",
        device,
        tiling,
        shared_bytes,
        **weight_format.settings(),
        PREPACKED=int(not plain),
        TokenSource="struct GatheredTokens" if resident_columns else "struct StreamedTokens",
        INPUT_COLUMNS=resident_columns,
        In=token,
        MmaAccumulator=torch.int32 if token == torch.int8 else torch.float32,
        Out=out,
        Bias=bias,
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
