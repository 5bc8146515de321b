"""PyTorch's own kernel for each format."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm
from ..problems.gemm_w4 import GemmW4
from ..problems.problem import Entry

_FEWEST_INT8_ROWS = 32
"""On a GPU, `torch._int_mm` needs more than 16 rows, so smaller batches are padded to this many."""


def enter(problem: GemmW4 | Gemm8Bit) -> Entry:
    if isinstance(problem, GemmW4):
        return _w4(problem)
    if isinstance(problem, GroupedGemm):
        return _grouped_fp8(problem)
    return _int8(problem) if problem.scheme == "w8a8" else _fp8(problem)


def _w4(problem: GemmW4) -> Entry:
    codes, group_size = problem.codes(), problem.weight.group_size
    if codes.is_cpu:
        weight, kernel = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), torch._weight_int4pack_mm_for_cpu
    else:
        weight = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
        kernel = torch._weight_int4pack_mm
    operands = weight, pad(problem.scales()[..., None], (0, 1))  # Each scale is followed by an offset of zero.
    return Entry(lambda weight, scales: kernel(problem.x, weight, group_size, scales), operands)


def _int8(problem: Gemm8Bit) -> Entry:
    a, scale_a, _ = problem.tokens
    rows = a if a.is_cpu else pad(a, (0, 0, 0, max(_FEWEST_INT8_ROWS - problem.m, 0)))
    return Entry(
        lambda weight: torch._int_mm(rows, weight.T),
        (problem.weight,),
        lambda sums: sums[: problem.m] * scale_a * problem.weight_scale,
        "no scales",
    )


def _fp8(problem: Gemm8Bit) -> Entry:
    a, scale_a, _ = problem.tokens
    scale_a = scale_a.T.contiguous().T if problem.blocked else scale_a

    def multiply(weight: Tensor, scale: Tensor) -> Tensor:
        scale_b = scale.T if problem.blocked else scale[None]
        return torch._scaled_mm(
            a, weight.T, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=problem.fast_accum
        )

    return Entry(multiply, (problem.weight, problem.weight_scale))


def _grouped_fp8(problem: GroupedGemm) -> Entry:
    a, scale_a, ends = problem.tokens.codes, problem.tokens.scale.flatten(), problem.m_sizes.cumsum(dim=0).int()

    def multiply(weights: Tensor, scales: Tensor) -> Tensor:
        return torch._scaled_grouped_mm(
            a, weights.mT, scale_a, scales, ends, out_dtype=torch.bfloat16, use_fast_accum=problem.fast_accum
        )

    return Entry(multiply, (problem.weight, problem.weight_scale))
