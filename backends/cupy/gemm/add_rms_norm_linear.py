"""The launcher of `add_rms_norm_linear`. A call that it declines runs as separate operators.

Every SM normalizes all the tokens, which pays only for a few. With more, a kernel before the GEMV or the skinny GEMM
normalizes them, and only the gate is fused.
"""

import torch
from torch import Tensor

from infiniops.backend import FLOAT_WEIGHTS, SILU_GATE, Call, Gemm, Plan, scheme_options
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.ops.add_rms_norm_linear import AddRMSNormLinear

from ..elementwise.add_rms_norm import add_rms_norm
from ..formats.fragment_layout import FRAGMENTS
from ..gemv.gemv import Norm, plan_gemv, prepacked_weights, row_major_weights
from ..gemv.tiling import (
    MOST_COPIED_ELEMENTS,
    MOST_NORMED_ELEMENTS,
    MOST_TOKENS,
    beats_gemms,
    misfit,
    prepacked_tiling,
    row_major_tiling,
)
from ..work_per_sm import tiles_per_sm
from .hopper import skinny

_MOST_NORMED_TOKENS = 4
_PREPACKED = {"w4a16": 2, "mxfp4": 2, "nvfp4": 2, "w8a16": _MOST_NORMED_TOKENS, "fp8a16": _MOST_NORMED_TOKENS}
"""The weight-only schemes, each with the most tokens for which it fuses the norm."""
OPTIONS = SILU_GATE | FLOAT_WEIGHTS | scheme_options("w8a8", "fp8", *_PREPACKED)


def add_rms_norm_linear(plan: Plan, call: Call[Gemm], operands: AddRMSNormLinear, out: Tensor, total: Tensor) -> None:
    x, weight = operands.residual, operands.weight
    norm = Norm(operands.addend, operands.norm_weight, operands.eps, total)
    if not isinstance(weight, Tensor) and _takes_skinny_gemm(call, weight.scheme):
        tiling = skinny.choose_tiling(call, call.options >= SILU_GATE)
        x = _normalized(plan, call, x, norm)
        skinny.plan_gemm(plan, call.device, x, weight, operands.bias, out, tiling, after_norm=True)
        return
    normalizes = call.rows <= _MOST_NORMED_TOKENS
    if isinstance(weight, Tensor):
        weights = row_major_weights(weight, None, row_major_tiling(call, weight.itemsize))
    elif weight.scheme in _PREPACKED:
        weights = prepacked_weights(call, weight, prepacked_tiling(call, weight.scheme, normalizes))
    else:
        weights = row_major_weights(weight.tensors["packed"], weight.tensors["scale"], row_major_tiling(call, 1))
    if normalizes:
        plan_gemv(plan, call, x, weights, operands.bias, out, norm)
    else:
        plan_gemv(plan, call, _normalized(plan, call, x, norm), weights, operands.bias, out, norm=None)


def _normalized(plan: Plan, call: Call[Gemm], residual: Tensor, norm: Norm) -> Tensor:
    normed = plan.workspace(torch.empty_like(norm.total))
    add_rms_norm(plan, call, AddRMSNorm(residual, norm.addend, norm.weight, norm.eps), normed, norm.total)
    return normed


def _takes_skinny_gemm(call: Call[Gemm], scheme: str) -> bool:
    """Its gate and up must each be whole tiles."""
    too_many_to_normalize = scheme in _PREPACKED and call.rows > _PREPACKED[scheme]
    return too_many_to_normalize and call.problem.n % 32 == 0 and skinny.beats_other_kernels(call, scheme)


def declines(call: Call[Gemm]) -> str | None:
    gated = call.options >= SILU_GATE
    scheme = next((each for each in _PREPACKED if call.options >= scheme_options(each)), None)
    if call.options >= FLOAT_WEIGHTS and call.rows > _MOST_NORMED_TOKENS and tiles_per_sm(call) >= 16:
        return misfit(call, MOST_TOKENS, MOST_COPIED_ELEMENTS, 64, gated)  # On an LM head it beats cuBLAS.
    if scheme is None:
        k_multiple = 64 if call.options >= FLOAT_WEIGHTS else 128
        return misfit(call, _MOST_NORMED_TOKENS, MOST_NORMED_ELEMENTS, k_multiple, gated)
    if call.layout != FRAGMENTS.name:
        return "a weight-only format must be prepacked"
    if _takes_skinny_gemm(call, scheme):
        return None
    if call.rows <= _MOST_NORMED_TOKENS:
        return misfit(call, _PREPACKED[scheme], MOST_NORMED_ELEMENTS, 128, gated)
    if reason := misfit(call, MOST_TOKENS, MOST_COPIED_ELEMENTS, 128, gated):
        return reason
    # With no gate's kernel between them, the next GEMM's blocks crowd onto the SMs that finish first. Up to this hidden
    # size, that GEMM's blocks are too large to share an SM.
    pays = gated and call.problem.k <= 4096 and beats_gemms(call, scheme)
    return None if pays else "for this many tokens, only the gate of a wide weight is fused"
