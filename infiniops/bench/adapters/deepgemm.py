"""DeepGEMM, which takes only block scales.

A row's scale is the same as that scale in each of the row's blocks. A weight's scales, one for each output, fit no
block: the kernel gets the same codes with scales of one, and the real ones are applied to its result, untimed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import deep_gemm
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats.block_scales import count_blocks
from ...utils.arithmetic import ceil_div
from ..problems.gemm_8bit import Gemm8Bit, GroupedGemm
from ..problems.problem import Entry

_TALLEST_TILE = 256


def enter(problem: Gemm8Bit) -> list[Entry]:
    entry = _entry(problem)
    with_pdl = entry._replace(function=partial(entry.function, pdl=True), note=f"{entry.note}, PDL".lstrip(", "))
    return [entry, with_pdl]


def _entry(problem: Gemm8Bit) -> Entry:
    a, scale_a = problem.tokens.codes, problem.tokens.scale.expand(-1, count_blocks(problem.k))
    weight, scale_b = problem.weight, problem.weight_scale
    if not problem.blocked:
        scale_b = scale_b.new_ones(*weight.shape[:-2], count_blocks(problem.n), count_blocks(problem.k))

    if not isinstance(problem, GroupedGemm):
        entry = Entry(_bind(deep_gemm.fp8_gemm_nt, a, scale_a), (weight, scale_b))
    elif any(size % deep_gemm.get_mk_alignment_for_contiguous_layout() for size in problem.sizes):
        entry = _masked(problem, scale_a, scale_b)
    else:
        group_of_row = torch.repeat_interleave(problem.m_sizes).int()
        entry = Entry(_bind(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, scale_a, group_of_row), (weight, scale_b))

    if problem.blocked:
        return entry
    scales = problem.weight_scale
    scales = scales.repeat_interleave(problem.m_sizes, dim=0) if isinstance(problem, GroupedGemm) else scales
    return entry._replace(read=lambda result: entry.read(result) * scales, note="no column scales")


def _masked(problem: GroupedGemm, scale_a: Tensor, scale_b: Tensor) -> Entry:
    """Use the masked grouped GEMM for groups that are not whole tiles. It pads every group to the same height."""
    tallest = max(problem.sizes)
    height = _TALLEST_TILE * ceil_div(tallest, _TALLEST_TILE)
    filled = torch.arange(height, device=problem.device) < problem.m_sizes[:, None]

    def pad_groups(rows: Tensor) -> Tensor:
        return rows.new_zeros(*filled.shape, rows.shape[1]).index_put_((filled,), rows)

    a = pad_groups(problem.tokens.codes.view(torch.uint8)).view(problem.weight.dtype)
    multiply = _bind(deep_gemm.fp8_m_grouped_gemm_nt_masked, a, pad_groups(scale_a), problem.m_sizes.int(), tallest)
    return Entry(multiply, (problem.weight, scale_b), lambda padded: padded[filled])


def _bind(kernel: Callable[..., None], a: Tensor, scale_a: Tensor, *groups: Any) -> Callable[..., Tensor]:
    # Unless the scales run along M, in columns of a multiple of 16 bytes, each call launches a kernel to make them.
    rows = a.shape[-2]
    scale_a = pad(scale_a.mT, (0, -rows % 4)).contiguous()[..., :rows].mT

    def multiply(weight: Tensor, scale_b: Tensor, pdl: bool = False) -> Tensor:
        out = a.new_empty((*a.shape[:-1], weight.shape[-2]), dtype=torch.bfloat16)
        deep_gemm.set_pdl(pdl)
        kernel((a, scale_a), (weight, scale_b), out, *groups, compiled_dims="nk")  # N and K become constants.
        return out

    return multiply
