"""The grouped int8 or fp8 GEMM of mixture-of-experts layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import BLOCK_SCALES, NO_OPTIONS, PLAIN, Gemm
from ..formats.block_scales import count_blocks
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import ACTIVATIONS, FP8, INDICES, SCALES, Checks
from .scaled_mm import ScaledMM


@operator
def grouped_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    m_sizes: Tensor,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`scaled_mm` of each group's rows with that group's matrix. Rows past the last group come out as zeros.

    Args:
        a: [M, K], int8 or fp8, with each group's rows together.
        b: [G, K, N] in the same dtype; `weights.mT` is the fast layout.
        scale_a: [M] or [M, 1]; for fp8 blocks, [M, ceil(K/128)].
        scale_b: [G, N]; for fp8 blocks, [G, ceil(K/128), ceil(N/128)].
        m_sizes: [G] row counts, on the same device. A group may be empty.
        out_dtype: float16, bfloat16 or float32.
        fast_accum: allow the tensor cores' reduced-precision fp8 accumulator over all of K.
        out: [M, N] of `out_dtype`, to fill and return.
    """
    check = Checks("grouped_scaled_mm")
    check.tensor("a", a, (torch.int8, FP8), ("M", "K"))
    m, k = a.shape
    check.tensor("b", b, (a.dtype,), ("G", k, "N"))
    groups, _, n = b.shape
    blocks = (groups, count_blocks(k), count_blocks(n))
    check.tensor("scale_b", scale_b, SCALES, (groups, n), *[blocks] * (a.dtype == FP8))
    if scale_b.ndim == 3:
        check.tensor("scale_a", scale_a, SCALES, (m, blocks[1]))
    else:
        scale_a = check.scale("scale_a", scale_a, m, (m,), (m, 1))
    check.tensor("m_sizes", m_sizes, INDICES, (groups,))
    check.dtype("out_dtype", out_dtype, ACTIVATIONS)
    check.out(out, out_dtype, (m, n))
    operands = (a, b, scale_a.float(), scale_b.float(), out_dtype, fast_accum, m_sizes)
    return _OPERATOR.result(*operands, shape=(m, n), flat=(m, n), out=out)


@dataclass(slots=True)
class GroupedScaledMM(Operands):
    """The operands are those of `ScaledMM`, with a leading G on `b` and `scale_b`.

    On a GPU, sizes are unchecked: a kernel takes a negative one as 0, and cuts the groups off at M.
    """

    a: Tensor
    b: Tensor
    scale_a: Tensor
    scale_b: Tensor
    out_dtype: torch.dtype
    fast_accum: bool
    m_sizes: Tensor

    def group(self, index: int, rows: slice) -> ScaledMM:
        """Return the GEMM of some rows with one group's matrix."""
        scales = self.scale_a[rows], self.scale_b[index]
        return ScaledMM(self.a[rows], self.b[index], *scales, self.out_dtype, self.fast_accum)

    def describe(self) -> tuple[Tensor, Gemm, str]:
        groups, k, n = self.b.shape
        return self.a, Gemm(n, k, groups), PLAIN

    def options(self) -> frozenset[str]:
        return BLOCK_SCALES if self.scale_a.ndim == 2 else NO_OPTIONS

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.a.new_empty((self.a.shape[0], self.b.shape[2]), dtype=self.out_dtype),)

    def check_indices(self) -> None:
        sizes, m = self.m_sizes.tolist(), self.a.shape[0]
        if min(sizes, default=0) < 0 or sum(sizes) > m:
            expected = f"counts from 0 up that add up to at most {m}"
            raise ValueError(Checks("grouped_scaled_mm").wrong("m_sizes", expected, sizes))


_OPERATOR = Operator(
    "grouped_scaled_mm",
    GroupedScaledMM,
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype, bool fast_accum, Tensor m_sizes",
)
