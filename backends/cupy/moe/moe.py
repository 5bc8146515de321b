"""The launcher of `moe`: sort the pairs by expert, run the two expert GEMMs, and sum each token's pairs."""

import torch
from torch import Tensor

from infiniops.backend import PLAIN, Call, Mixture, Plan, QuantizedWeight
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.eight_bit import EightBitWeight
from infiniops.formats.schemes import QUANTIZED_ACTIVATIONS
from infiniops.ops.moe import Moe
from infiniops.ops.quantize import Quantize

from ..elementwise.quantize import quantize
from ..gemm.align_rows import with_aligned_rows
from ..gemm.multistage import Tiling
from ..jit.arguments import copy_bytes
from .expert_gemm import ExpertGemm, plan_multistage, plan_wgmma
from .pairs import MOST_EXPERTS, Pairs, plan_pairs, reorder_pairs, sum_pairs
from .tilings import choose_tiling


def declines_moe(call: Call[Mixture]) -> str | None:
    experts, hidden, intermediate, top_k = call.problem
    if experts > MOST_EXPERTS:
        return f"it sorts at most {MOST_EXPERTS} experts"
    if max(call.rows * top_k, experts) * max(hidden, 2 * intermediate) >= 2**35 or call.rows * top_k >= 2**30:
        return "its tiles are counted in 32 bits"
    return None


def moe(plan: Plan, call: Call[Mixture], operands: Moe, out: Tensor) -> None:
    x, gate_up, down, (_, hidden, intermediate, _) = operands.input, operands.gate_up, operands.down, call.problem
    wgmma = call.device.has_wgmma and x.itemsize == 2 and _has_wgmma_form(gate_up) and _has_wgmma_form(down)
    first, second = (choose_tiling(call, gated, down.scheme, wgmma) for gated in (True, False))
    pairs = plan_pairs(plan, call, operands.expert_ids, first.tokens)

    def multiply(tokens: Tensor, weight: QuantizedWeight, bias: Tensor | None, gating: str | None, to: Tensor) -> None:
        inputs = _plan_inputs(plan, call, pairs, tokens, weight, gathers=gating is not None)
        gemm = ExpertGemm(pairs, operands.expert_weights, *inputs, weight.stored, bias, gating, to)
        if isinstance(tiling := second if gating is None else first, Tiling):
            plan_multistage(plan, call.device, gemm, tiling)
        else:
            plan_wgmma(plan, call.device, gemm, tiling)

    gated = plan.workspace(x.new_empty(pairs.rows, intermediate))
    if intermediate:
        multiply(x, gate_up, operands.gate_up_bias, operands.gating, gated)
    if isinstance(second, Tiling) and second.cluster > 1:  # Each cluster sums one token's pairs.
        multiply(gated, down, operands.down_bias, None, out)
        return
    # wgmma serves many tokens, whose terms are in 16 bits, as writing and reading them is bound by memory.
    terms = plan.workspace(x.new_empty(pairs.rows, hidden, dtype=torch.float32 if isinstance(second, Tiling) else None))
    multiply(gated, down, operands.down_bias, None, terms)
    sum_pairs(plan, call.device, pairs, terms, out)


def _plan_inputs(
    plan: Plan, call: Call[Mixture], pairs: Pairs, tokens: Tensor, weight: QuantizedWeight, gathers: bool
) -> tuple[Tensor, Tensor | None, bool]:
    """Reorder, quantize and align a GEMM's tokens as its weight needs. Return them, their scales, and `gathers`."""
    scales = None
    if (order := weight.tensors.get("order")) is not None:
        tokens, gathers = reorder_pairs(plan, call.device, pairs, tokens, order, gathers), False
    if weight.scheme in QUANTIZED_ACTIVATIONS:
        code, blocked = QUANTIZED_ACTIVATIONS[weight.scheme]
        tokens, scales = Quantize(tokens, None, BLOCK if blocked else None, code).plan(plan, call, quantize)
    return with_aligned_rows(plan, call.device, tokens) if tokens.numel() else tokens, scales, gathers


def _has_wgmma_form(weight: QuantizedWeight) -> bool:
    if any(size % 16 or not size for size in weight.shape[1:]):
        return False
    if isinstance(weight, EightBitWeight):
        return copy_bytes(weight.packed) == 16
    return weight.layout != PLAIN and weight.scheme != "w4a8"
