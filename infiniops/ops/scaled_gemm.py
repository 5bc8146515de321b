"""The plain and the grouped 8-bit GEMM in one form, for a backend that serves both with one kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.block_scales import BLOCK
from .grouped_scaled_mm import GroupedScaledMM
from .scaled_mm import ScaledMM

INT8, INT8_ZERO_POINT, FP8_FAST, FP8_EXACT, FP8_BLOCK = "int8", "int8_zero_point", "fp8", "fp8_exact", "fp8_block"


class ScaledGemm(NamedTuple):
    """The operands of either GEMM. A plain one has no `sizes`, and unused leading dimensions are left out."""

    tokens: Tensor
    """[M, K]."""
    weights: Tensor
    """[group, N, K]."""
    token_scales: Tensor
    """[block of K, M]."""
    weight_scales: Tensor
    """[group, block of K, N or block of N]."""
    fast_accum: bool = False
    bias: Tensor | None = None
    zero_points: Tensor | None = None
    sizes: Tensor | None = None

    @classmethod
    def of(cls, operands: ScaledMM | GroupedScaledMM) -> "ScaledGemm":
        scale_a, scale_b = operands.scale_a, operands.scale_b
        first = operands.a, operands.b.mT, scale_a if scale_a.ndim == 1 else scale_a.T
        if isinstance(operands, ScaledMM):
            return cls(*first, scale_b, operands.fast_accum, operands.bias, operands.zero_point_a)
        return cls(
            *first, scale_b if scale_b.ndim == 3 else scale_b[:, None], operands.fast_accum, sizes=operands.m_sizes
        )

    def chunk(self, rows: slice, outputs: slice) -> "ScaledGemm":
        """Return a chunk of a plain GEMM. With block scales, `outputs` must start and stop on the edge of a block."""
        blocks = slice(outputs.start // BLOCK, outputs.stop // BLOCK) if self.form == FP8_BLOCK else outputs
        return ScaledGemm(
            *(self.tokens[rows], self.weights[outputs], self.token_scales[..., rows], self.weight_scales[..., blocks]),
            self.fast_accum,
            None if self.bias is None else self.bias[outputs],
            None if self.zero_points is None else self.zero_points[rows],
        )

    @property
    def groups(self) -> int:
        """The number of groups, or 0 for a plain GEMM."""
        return 0 if self.sizes is None else len(self.sizes)

    @property
    def form(self) -> str:
        """How the GEMM accumulates and scales: one of the five forms above, which tuning tables store."""
        if self.zero_points is not None:
            return INT8_ZERO_POINT
        return FP8_BLOCK if self.token_scales.ndim == 2 else plain_form(self.tokens.dtype, self.fast_accum)


def plain_form(dtype: torch.dtype, fast_accum: bool) -> str:
    """Return the form of a GEMM that has neither zero points nor block scales."""
    return INT8 if dtype == torch.int8 else FP8_FAST if fast_accum else FP8_EXACT
