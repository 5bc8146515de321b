"""vLLM's Marlin, a kernel for 4-bit weights."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.scalar_type import scalar_types

from ..problems.gemm_w4 import GemmW4
from ..problems.problem import Entry

_SPLIT_K_REDUCTIONS = {"fp32 reduce": {"use_fp32_reduce": True}, "bf16 reduce": {}, "atomics": {"use_atomic_add": True}}


def enter(problem: GemmW4) -> list[Entry]:
    if problem.n % 64 or problem.k % 128 or problem.k == 128:
        raise NotImplementedError("serves N in multiples of 64, and K of two or more whole groups")
    codes, sizes = problem.weight.codes, {"size_n": problem.n, "size_k": problem.k}
    no_order = codes.new_empty(0)
    weight = bind(ops.gptq_marlin_repack, perm=no_order)(codes.T.contiguous(), num_bits=4, **sizes)
    # It reads the scales of each 64 outputs as a transposed 8 by 8 matrix.
    scales = problem.scales().unflatten(1, (-1, 8, 8)).mT.flatten(1)
    gemm = partial(
        bind(ops.marlin_gemm, a_scales=None, g_idx=no_order, perm=no_order),
        problem.x,
        c=None,
        b_bias=None,
        global_scale=None,
        b_zeros=None,
        workspace=codes.new_zeros(torch.cuda.get_device_properties(problem.device).multi_processor_count),
        b_q_type=scalar_types.uint4b8,
        size_m=problem.m,
        **sizes,
    )

    def multiply(options: dict[str, bool], weight: Tensor, scales: Tensor) -> object:
        return gemm(b_q_weight=weight, b_scales=scales, **options)

    return [Entry(partial(multiply, each), (weight, scales), note=name) for name, each in _SPLIT_K_REDUCTIONS.items()]


def bind(function: Callable[..., Any], **unused: Tensor | None) -> Callable[..., Any]:
    """Bind the arguments that vLLM 0.26 requires, unless this version has dropped them."""
    return partial(function, **{name: each for name, each in unused.items() if name in signature(function).parameters})
