"""MSLK's CUTLASS kernels."""

from functools import partial

import mslk  # noqa: F401 (registers torch.ops.mslk)
import torch

from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm
from ..problems.gemm_w4 import GemmW4
from ..problems.problem import Entry

_OPS = torch.ops.mslk


def enter(problem: GemmW4 | Gemm8Bit) -> Entry:
    if isinstance(problem, GemmW4):
        return _w4(problem)
    (a, scale_a, _), operands = problem.tokens, (problem.weight, problem.weight_scale)
    if isinstance(problem, GroupedGemm):
        stacked, sizes = _OPS.f8f8bf16_rowwise_grouped_stacked, problem.m_sizes
        return Entry(lambda weights, scales: stacked(a, weights, scale_a, scales, sizes), operands)
    rowwise, row_scales = partial(_OPS.f8f8bf16_rowwise, use_fast_accum=problem.fast_accum), scale_a.flatten()
    return Entry(lambda weight, scale: rowwise(a, weight, row_scales, scale), operands)


def _w4(problem: GemmW4) -> Entry:
    # Flipping a nibble's top bit turns a code into `code - 8` in two's complement.
    signed = (problem.weight.codes.view(torch.uint8) ^ 0x88).view(torch.int8)
    scales = problem.scales()
    offsets = torch.zeros_like(scales)  # It has no bf16 kernel without them.
    return Entry(partial(_OPS.bf16i4bf16_shuffled, problem.x), (*_OPS.preshuffle_i4(signed, scales), offsets))
