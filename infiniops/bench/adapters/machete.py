"""vLLM's Machete, a CUTLASS kernel for 4-bit weights on Hopper."""

from functools import partial

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.scalar_type import scalar_types

from ..problems.gemm_w4 import GemmW4
from ..problems.problem import Entry


def enter(problem: GemmW4) -> list[Entry]:
    if torch.cuda.get_device_capability(problem.device)[0] != 9 or problem.n % 128 or problem.k % 128:
        raise NotImplementedError("serves Hopper, and N and K in multiples of 128")
    types = problem.x.dtype, scalar_types.uint4b8, torch.bfloat16  # Of the tokens, the codes and the scales.
    operands = ops.machete_prepack_B(problem.weight.codes.T, *types), problem.scales()

    def multiply(schedule: str | None, weight: Tensor, scales: Tensor) -> object:
        groups = {"b_group_scales": scales, "b_group_size": problem.weight.group_size}
        return ops.machete_mm(problem.x, weight, scalar_types.uint4b8, schedule=schedule, **groups)

    # Its heuristic picks one of these schedules, and not always the fastest.
    schedules = [None, *ops.machete_supported_schedules(*types)]
    return [Entry(partial(multiply, each), operands, note=each.split("_")[0] if each else "") for each in schedules]
