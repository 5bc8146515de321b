"""The definitions of a mixture of experts' operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from infiniops.backend import Call, QuantizedWeight
from infiniops.formats.casts import SMALLEST_SCALE
from infiniops.ops.linear import lower_linear
from infiniops.ops.moe import Moe, apply_gating
from infiniops.ops.route import LinearRoute, Route

from .gemm import LINEAR_OPERATORS


def route(call: Call, operands: Route, ids: Tensor, weights: Tensor) -> None:
    logits = operands.logits.float()
    scores = logits.softmax(dim=1) if operands.scoring == "softmax" else logits.sigmoid()
    keys = _nan_lowest(scores if operands.bias is None else scores + operands.bias)
    if operands.top_groups == operands.groups:
        chosen = _best(keys, operands.top_k)
    else:
        competing = _experts_of_best_runs(keys.unflatten(1, (operands.groups, -1)), operands.top_groups)
        chosen = competing.gather(1, _best(keys.gather(1, competing), operands.top_k))
    kept = scores.gather(1, chosen)
    if operands.normalize:
        kept = kept / kept.sum(dim=1, keepdim=True).clamp(min=SMALLEST_SCALE)
    ids.copy_(chosen)
    weights.copy_(kept * operands.scale)


def linear_route(call: Call, operands: LinearRoute, ids: Tensor, weights: Tensor) -> None:
    route(call, operands.with_logits(), ids, weights)


def moe(call: Call, operands: Moe, out: Tensor) -> None:
    """Every expert runs on every token and keeps its own pairs, since to gather its rows would wait for the device."""
    ids = operands.expert_ids
    results = out.new_zeros((*ids.shape, out.shape[1]), dtype=torch.float32)
    for expert in range(call.problem.experts):
        result = run_expert(operands, expert, operands.input, LINEAR_OPERATORS)
        results = torch.where(ids[..., None] == expert, result[:, None] * operands.expert_weights[..., None], results)
    out.copy_(sum_pairs(results))


def run_expert(operands: Moe, expert: int, x: Tensor, linear_operators: dict[str, Callable[..., None]]) -> Tensor:
    """Compute one expert's float32 results for some tokens, with a backend's `run` for each linear operator."""

    def project(x: Tensor, weights: QuantizedWeight, biases: Tensor | None) -> Tensor:
        result = x.new_empty((len(x), weights.shape[1]), dtype=torch.float32)
        call, gemm = lower_linear(x.float(), weights.expert(expert), None if biases is None else biases[expert])
        if result.numel():
            linear_operators[call.operator](call, gemm, result)
        return result

    gate, up = project(x, operands.gate_up, operands.gate_up_bias).tensor_split(2, dim=1)
    return project(apply_gating(gate, up, operands.gating).to(x.dtype), operands.down, operands.down_bias)


def sum_pairs(results: Tensor) -> Tensor:
    """Sum [T, top_k, H] in the order of `top_k`, which `Tensor.sum` does not promise."""
    first, *others = results.unbind(dim=1)
    return sum(others, start=first)


def _experts_of_best_runs(runs: Tensor, count: int) -> Tensor:
    """Return the ids, in rising order, of the experts in the `count` best of each token's runs [T, groups, width]."""
    width = runs.shape[2]
    scores = _nan_lowest(runs.topk(min(2, width), dim=2).values.sum(dim=2))
    firsts = width * _best(scores, count).sort(dim=1).values
    return (firsts[..., None] + torch.arange(width, device=runs.device)).flatten(1)


def _best(keys: Tensor, count: int) -> Tensor:
    """The sort is stable, so that a tie goes to the lower index. `topk` promises no order among ties."""
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _nan_lowest(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)
