"""A mixture of experts: sort the routed pairs by expert, run both GEMMs over all the experts, and sum by token."""

import torch
from torch import Tensor

from infiniops.backend import Call, Mixture, Plan, QuantizedWeight
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.schemes import QUANTIZED_ACTIVATIONS
from infiniops.ops.moe import Moe
from infiniops.ops.quantize import Quantize

from .elementwise import apply_gating
from .gemm.frame import multiply
from .gemm.tokens import Routes, Tokens
from .gemm.weights import describe_weight
from .jit.instructions import multiply_add
from .jit.kernel import Kernel, Task
from .jit.vectors import F32, I64, Variable, loop, vectors_of, when, zeros
from .jit.views import View
from .quantize import quantize


def moe(plan: Plan, call: Call[Mixture], operands: Moe, out: Tensor) -> None:
    (experts, hidden, intermediate, top_k), ids = call.problem, operands.expert_ids
    pairs = len(out) * top_k

    def workspace(dtype: torch.dtype, *shape: int) -> Tensor:
        return plan.workspace(out.new_empty(shape, dtype=dtype))

    routes, rows = (
        Routes(*(workspace(torch.int64, size) for size in (experts, pairs, pairs))),
        workspace(torch.int64, *ids.shape),
    )
    _sort(plan, call, ids, *routes, rows, units=1, work=pairs, buffer=2 * experts)

    projected, results = workspace(torch.float32, pairs, 2 * intermediate), workspace(torch.float32, pairs, hidden)
    gated = workspace(out.dtype, pairs, intermediate)
    _project(plan, call, operands.input, operands.gate_up, operands.gate_up_bias, projected, routes)
    apply_gating(plan, call, projected[:, :intermediate], projected[:, intermediate:], operands.gating, gated)
    _project(plan, call, gated, operands.down, operands.down_bias, results, routes._replace(tokens=None))
    _sum(plan, call, results, rows, operands.expert_weights, out, units=len(out), work=pairs * hidden, buffer=hidden)


def _project(
    plan: Plan, call: Call, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, routes: Routes
) -> None:
    tokens = Tokens(x)
    if weight.scheme in QUANTIZED_ACTIVATIONS:
        code, blocked = QUANTIZED_ACTIVATIONS[weight.scheme]
        tokens = Tokens(*Quantize(x, None, BLOCK if blocked else None, code).plan(plan, call, quantize))
    multiply(plan, call, tokens, describe_weight(weight), bias, out, routes)


@Kernel
def _sort(task: Task, ids: View, counts: View, row_experts: View, row_tokens: View, pair_rows: View) -> None:
    """A counting sort, which gives each pair a row. A skipped pair gets -1, as does the expert of a spare row."""
    (tokens, top_k), experts = ids.shape[-2:], counts.shape[-1]
    count, next_row, used = counts.pointer(I64, 0), task.buffer().view(I64), Variable(0)
    for expert in loop(0, experts):
        count[expert] = 0
    for pair in loop(0, tokens * top_k):
        expert = ids.integer(pair // top_k, pair % top_k)
        row_experts.pointer(I64, pair)[0] = pair_rows.pointer(I64, 0, 0)[pair] = -1
        with when((expert >= 0) & (expert < experts)):
            count[expert] += 1
    for expert in loop(0, experts):
        next_row[expert] = used.value
        used.value += count[expert]
    for pair in loop(0, tokens * top_k):
        expert = ids.integer(pair // top_k, pair % top_k)
        with when((expert >= 0) & (expert < experts)):
            row = pair_rows.pointer(I64, 0, 0)[pair] = next_row[expert]
            row_experts.pointer(I64, row)[0], row_tokens.pointer(I64, row)[0] = expert, pair // top_k
            next_row[expert] = row + 1


@Kernel
def _sum(task: Task, results: View, pair_rows: View, weights: View, out: View) -> None:
    (tokens, hidden), total, result = out.shape[-2:], task.buffer(), task.buffer()
    for token in task.share(tokens):
        for column in vectors_of(hidden):
            total[column] = zeros(F32)
        for place in loop(0, pair_rows.shape[-1]):
            with when((row := pair_rows.integer(token, place)) >= 0):
                results.read(result, hidden, row, 0)
                weight = weights.number(token, place)
                for column in vectors_of(hidden):
                    total[column] = multiply_add(result.load(column), weight, total.load(column))
        out.write(total, hidden, token, 0)
