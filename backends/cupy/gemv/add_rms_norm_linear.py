"""The launcher of `add_rms_norm_linear`. A call that it declines runs as separate operators.

Every SM normalizes all the tokens, which pays only for a few. With more, a kernel before the GEMV normalizes them, and
only the gate is fused.
"""

import torch
from torch import Tensor

from infiniops.backend import FLOAT_WEIGHTS, SILU_GATE, Call, Gemm, Plan, scheme_options
from infiniops.ops.add_rms_norm import AddRMSNorm
from infiniops.ops.add_rms_norm_linear import AddRMSNormLinear

from ..elementwise.add_rms_norm import add_rms_norm
from ..formats.fragment_layout import FRAGMENTS
from .gemv import Norm, plan_gemv, prepacked_weights, row_major_weights
from .tiling import (
    MOST_COPIED_ELEMENTS,
    MOST_NORMED_ELEMENTS,
    MOST_TOKENS,
    beats_gemms,
    misfit,
    prepacked_tiling,
    row_major_tiling,
)

_MOST_NORMED_TOKENS = 4
_PREPACKED = {"w4a16": 2, "mxfp4": 2, "nvfp4": 2, "w8a16": _MOST_NORMED_TOKENS, "fp8a16": _MOST_NORMED_TOKENS}
"""The weight-only schemes, each with the most tokens for which it fuses the norm."""
OPTIONS = SILU_GATE | FLOAT_WEIGHTS | scheme_options("w8a8", "fp8", *_PREPACKED)


def add_rms_norm_linear(plan: Plan, call: Call[Gemm], operands: AddRMSNormLinear, out: Tensor, total: Tensor) -> None:
    x, weight, normalizes = operands.residual, operands.weight, call.rows <= _MOST_NORMED_TOKENS
    if isinstance(weight, Tensor):
        weights = row_major_weights(weight, None, row_major_tiling(call, weight.itemsize))
    elif weight.scheme in _PREPACKED:
        weights = prepacked_weights(call, weight, prepacked_tiling(call, weight.scheme, normalizes))
    else:
        weights = row_major_weights(weight.tensors["packed"], weight.tensors["scale"], row_major_tiling(call, 1))
    norm = Norm(operands.addend, operands.norm_weight, operands.eps, total)
    if not normalizes:
        x = plan.workspace(torch.empty_like(total))
        add_rms_norm(plan, call, AddRMSNorm(operands.residual, norm.addend, norm.weight, norm.eps), x, total)
    plan_gemv(plan, call, x, weights, operands.bias, out, norm if normalizes else None)


def declines(call: Call[Gemm]) -> str | None:
    gated = call.options >= SILU_GATE
    scheme = next((each for each in _PREPACKED if call.options >= scheme_options(each)), None)
    if scheme is None:
        k_multiple = 64 if call.options >= FLOAT_WEIGHTS else 128
        return misfit(call, _MOST_NORMED_TOKENS, MOST_NORMED_ELEMENTS, k_multiple, gated)
    if call.layout != FRAGMENTS.name:
        return "a weight-only format must be prepacked"
    if call.rows <= _MOST_NORMED_TOKENS:
        return misfit(call, _PREPACKED[scheme], MOST_NORMED_ELEMENTS, 128, gated)
    if reason := misfit(call, MOST_TOKENS, MOST_COPIED_ELEMENTS, 128, gated):
        return reason
    # With no gate's kernel between them, the next GEMM's blocks crowd onto the SMs that finish first. Up to this hidden
    # size, that GEMM's blocks are too large to share an SM.
    pays = gated and call.problem.k <= 4096 and beats_gemms(call, scheme)
    return None if pays else "for this many tokens, only the gate of a wide weight is fused"
