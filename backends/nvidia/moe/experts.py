"""`moe` as a sort, two GEMMs that gather and scatter their rows, and a weighted sum of each token's pairs.

The scratch has a row for each pair. Those of skipped pairs are never written, and nothing in them reaches the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Call, Mixture, Plan
from infiniops.ops.moe import Moe
from infiniops.utils.arithmetic import ceil_div

from ..gemm.weight_gemm import multiply
from ..kernel import Kernel
from .sort import sort_pairs

_BLOCK = 1024


def moe(plan: Plan, call: Call[Mixture], operands: Moe, out: Tensor) -> None:
    experts, hidden, intermediate, top_k = call.problem
    x, ids, weights, scheme = operands.input, operands.expert_ids, operands.expert_weights, operands.down.scheme
    schedule = sort_pairs(plan, call, ids)
    gated = plan.workspace(x.new_empty((ids.numel(), intermediate)))
    results = plan.workspace(x.new_empty((ids.numel(), hidden), dtype=torch.float32))
    if intermediate:
        multiply(plan, call, scheme, x, operands.gate_up, operands.gate_up_bias, gated, schedule, operands.gating)
    multiply(plan, call, scheme, gated, operands.down, operands.down_bias, results, schedule)
    _sum_pairs.plan(
        plan,
        len(out) * ceil_div(hidden, _BLOCK),
        *(results, ids, weights, out, hidden, experts, top_k, *ids.stride(), *weights.stride()),
        BLOCK=_BLOCK,
    )


def declines(call: Call[Mixture]) -> str | None:
    """A program of the quantizers takes 128 columns of a pair, which makes theirs the largest grid."""
    _, hidden, intermediate, top_k = call.problem
    programs = call.rows * top_k * ceil_div(max(hidden, intermediate, 1), 128)
    return "more than 2^30 blocks of the pairs' rows could outgrow the grid" if programs > 2**30 else None


@Kernel
@triton.jit(
    do_not_specialize=["experts", "top_k", "id_token_stride", "id_place_stride", "token_stride", "place_stride"],
    do_not_specialize_on_alignment=["ids", "weights"],
)
def _sum_pairs(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    id_token_stride: tl.tensor,
    id_place_stride: tl.tensor,
    # The strides of the weights.
    token_stride: tl.tensor,
    place_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(hidden, BLOCK)
    token, columns = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    ids += token * id_token_stride
    weights += token * token_stride
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(top_k):
        expert = tl.load(ids)
        used = (expert >= 0) & (expert < experts)
        end = tl.where(used, hidden, 0)
        result = tl.load(results + (token * top_k + place) * hidden + columns, mask=columns < end, other=0.0)
        total += tl.where(used, tl.load(weights).to(tl.float32), 0.0) * result
        ids += id_place_stride
        weights += place_stride
    tl.store(out + token * hidden + columns, total.to(out.dtype.element_ty), mask=columns < hidden)
