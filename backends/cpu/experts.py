"""A mixture of experts on the CPU, which runs each used expert's rows through the linear kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from infiniops.backend import Call, Mixture
from infiniops.ops.moe import Moe

from .eight_bit import linear_8bit, linear_w8a8i8
from .linear_w4 import linear_w4
from .reference.experts import run_expert, sum_pairs
from .weight_only import SCHEMES, linear

EXPERT_SCHEMES = ("w8a8", "fp8", "fp8_block", "w4a16", "w4a8", *SCHEMES)
_LINEAR_OPERATORS: dict[str, Callable[..., None]] = {
    "linear_w8a8i8": linear_w8a8i8,
    "linear_fp8": linear_8bit,
    "linear_w4": linear_w4,
    "linear": linear,
}


def moe(call: Call[Mixture], operands: Moe, out: Tensor) -> None:
    experts, hidden, _, top_k = call.problem
    ids, pairs = operands.expert_ids.flatten().sort(stable=True)
    used, counts = ids.unique_consecutive(return_counts=True)
    weights = operands.expert_weights.reshape(-1, 1)
    results = out.new_zeros((len(pairs), hidden), dtype=torch.float32)
    for expert, own in zip(used.tolist(), pairs.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            results[own] = run_expert(operands, expert, operands.input[own // top_k], _LINEAR_OPERATORS) * weights[own]
    out.copy_(sum_pairs(results.view(-1, top_k, hidden)))
