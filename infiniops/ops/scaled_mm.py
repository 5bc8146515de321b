"""The scaled GEMM of two int8 or two fp8 matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import BLOCK_SCALES, NO_OPTIONS, PLAIN, ZERO_POINTS, Gemm
from ..formats.block_scales import count_blocks
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import ACTIVATIONS, FP8, INTEGERS, SCALES, Checks, fits


@operator
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    zero_point_a: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`((a - zero_point_a) * scale_a) @ (b * scale_b) + bias`, rounded once.

    Args:
        a: [M, K], int8 or fp8.
        b: [K, N] in the same dtype; `weight.T` is the fast layout.
        scale_a: one element, [M] or [M, 1]; for fp8 blocks, [M, ceil(K/128)].
        scale_b: one element, [N] or [1, N]; for fp8 blocks, [ceil(K/128), ceil(N/128)]. Blocks are for both or neither.
        bias: [N].
        zero_point_a: for int8 only: integers; one element, [M] or [M, 1].
        out_dtype: float16, bfloat16 or float32.
        fast_accum: allow the tensor cores' reduced-precision fp8 accumulator over all of K.
        out: [M, N] of `out_dtype`, to fill and return.
    """
    check = Checks("scaled_mm")
    check.tensor("a", a, (torch.int8, FP8), ("M", "K"))
    m, k = a.shape
    check.tensor("b", b, (a.dtype,), (k, "N"))
    n = b.shape[1]
    blocks = (count_blocks(k), count_blocks(n))
    # The scale of a single block is the same as a per-tensor scale, and is treated as one.
    if a.dtype == FP8 and isinstance(scale_b, Tensor) and blocks != (1, 1) and fits(scale_b, blocks):
        check.tensor("scale_a", scale_a, SCALES, (m, blocks[0]))
        check.tensor("scale_b", scale_b, SCALES)
        scale_a, scale_b = scale_a.float(), scale_b.float()
    else:
        scale_a = check.scale("scale_a", scale_a, m, (m,), (m, 1))
        scale_b = check.scale("scale_b", scale_b, n, (n,), (1, n), *[blocks] * (a.dtype == FP8))
    if zero_point_a is not None:
        if a.dtype == FP8:
            raise ValueError(check.wrong("zero_point_a", "None for fp8", "a tensor"))
        zero_point_a = check.vector("zero_point_a", zero_point_a, INTEGERS, torch.int32, m, (m,), (m, 1))
    bias = check.bias(bias, n)
    check.dtype("out_dtype", out_dtype, ACTIVATIONS)
    check.out(out, out_dtype, (m, n))
    operands = (a, b, scale_a, scale_b, out_dtype, fast_accum, bias, zero_point_a)
    return _OPERATOR.result(*operands, shape=(m, n), flat=(m, n), out=out)


@dataclass(slots=True)
class ScaledMM(Operands):
    a: Tensor
    b: Tensor
    scale_a: Tensor
    """float32 [M]; a per-tensor scale has stride 0. Block scales keep their two dimensions."""
    scale_b: Tensor
    """float32 [N], likewise."""
    out_dtype: torch.dtype
    fast_accum: bool
    bias: Tensor | None = None
    zero_point_a: Tensor | None = None
    """int32 [M]."""

    @property
    def blocked(self) -> bool:
        return self.scale_a.ndim == 2

    def options(self) -> frozenset[str]:
        return BLOCK_SCALES if self.blocked else NO_OPTIONS if self.zero_point_a is None else ZERO_POINTS

    def describe(self) -> tuple[Tensor, Gemm, str]:
        k, n = self.b.shape
        return self.a, Gemm(n, k), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.out_dtype),)


_OPERATOR = Operator(
    "scaled_mm",
    ScaledMM,
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, ScalarType out_dtype, bool fast_accum, "
    "Tensor? bias, Tensor? zero_point_a",
)
