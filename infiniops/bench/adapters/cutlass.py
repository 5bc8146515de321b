"""vLLM's CUTLASS kernels for int8 and fp8, and its quantizers."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops

from ..problems.gemm_8bit import Gemm8Bit, Linear8Bit
from ..problems.problem import Entry


def enter(problem: Gemm8Bit) -> Entry:
    if problem.n % 16 or problem.k % 16:  # vLLM would run a Triton kernel instead.
        raise NotImplementedError("serves N and K in multiples of 16")
    codes, scales, _ = problem.tokens
    tokens = codes, scales.T.contiguous().T if problem.blocked else scales

    def multiply(weight: Tensor, scale: Tensor) -> object:
        a, scale_a = _quantize(problem) if isinstance(problem, Linear8Bit) else tokens
        scale_b = scale.T if problem.blocked else scale[:, None]
        return ops.cutlass_scaled_mm(a, weight.T, scale_a, scale_b, torch.bfloat16)

    return Entry(multiply, (problem.weight, problem.weight_scale))


def _quantize(problem: Linear8Bit) -> Any:
    if problem.scheme == "w8a8":
        return ops.scaled_int8_quant(problem.x)[:2]
    return ops.scaled_fp8_quant(problem.x, use_per_token_if_dynamic=True)
