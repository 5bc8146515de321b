"""The launcher of `add_rms_norm_linear`. A call that it declines runs as separate operators."""

from torch import Tensor

from infiniops.backend import FLOAT_WEIGHTS, SILU_GATE, Call, Gemm, Plan, scheme_options
from infiniops.formats.eight_bit import EightBitWeight
from infiniops.ops.add_rms_norm_linear import AddRMSNormLinear

from ..formats.fragment_layout import FRAGMENTS
from .gemv import Norm, int4_weights, plan_gemv, row_major_weights
from .tiling import (
    MOST_INT4_TOKENS,
    MOST_NORMED_ELEMENTS,
    MOST_ROW_MAJOR_TOKENS,
    int4_tiling,
    misfit,
    row_major_tiling,
)

OPTIONS = SILU_GATE | FLOAT_WEIGHTS | scheme_options("w4a16", "w8a8", "fp8")


def add_rms_norm_linear(plan: Plan, call: Call[Gemm], operands: AddRMSNormLinear, out: Tensor, total: Tensor) -> None:
    if isinstance(weight := operands.weight, Tensor):
        weights = row_major_weights(weight, None, row_major_tiling(weight.itemsize))
    elif isinstance(weight, EightBitWeight):
        weights = row_major_weights(weight.packed, weight.scale, row_major_tiling(1))
    else:
        weights = int4_weights(weight, int4_tiling(call))
    norm = Norm(operands.addend, operands.norm_weight, operands.eps, total)
    plan_gemv(plan, call, operands.residual, weights, operands.bias, out, norm)


def declines(call: Call[Gemm]) -> str | None:
    int4 = call.options >= scheme_options("w4a16")
    if int4 and call.layout != FRAGMENTS.name:
        return "a 4-bit weight must be prepacked"
    most_tokens = MOST_INT4_TOKENS if int4 else MOST_ROW_MAJOR_TOKENS
    k_multiple = 64 if call.options >= FLOAT_WEIGHTS else 128
    return misfit(call, most_tokens, MOST_NORMED_ELEMENTS, k_multiple, gated=call.options >= SILU_GATE)
