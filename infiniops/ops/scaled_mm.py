"""The product of two 8-bit matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import PLAIN
from ..planning import ceil_div
from .checks import ACTIVATIONS, FP8, SCALES, Checks, fits
from .operator import Operands, Operator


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
    """`(a * scale_a) @ (b * scale_b) + bias`, rounded once.

    Args:
        a: [M, K], int8 or fp8.
        b: [K, N] in the same dtype; `weight.T` is the fast layout.
        scale_a: one element, [M] or [M, 1].
        scale_b: one element, [N] or [1, N].
        bias: [N].
        zero_point_a: not implemented yet.
        out_dtype: float16, bfloat16 or float32.
        fast_accum: allow the tensor cores' short fp8 accumulator over all of K.
        out: [M, N] of `out_dtype`, to fill and return.
    """
    check = Checks("scaled_mm")
    check.tensor("a", a, (torch.int8, FP8), ("M", "K"))
    m, k = a.shape
    check.tensor("b", b, (a.dtype,), (k, "N"))
    n = b.shape[1]
    check.absent(zero_point_a=zero_point_a)
    if a.dtype == FP8 and _are_block_scales(check, scale_a, scale_b, m, n, k):
        raise check.unsupported("scaling by blocks")
    scale_a = check.scale("scale_a", scale_a, m, (m,), (m, 1))
    scale_b = check.scale("scale_b", scale_b, n, (n,), (1, n))
    bias = check.bias(bias, n)
    check.dtype("out_dtype", out_dtype, ACTIVATIONS)
    check.out(out, out_dtype, (m, n))
    return _OPERATOR.result(a, b, scale_a, scale_b, bias, out_dtype, fast_accum, shape=(m, n), flat=(m, n), out=out)


def _are_block_scales(check: Checks, scale_a: Tensor, scale_b: Tensor, m: int, n: int, k: int) -> bool:
    check.tensor("scale_a", scale_a, SCALES)
    check.tensor("scale_b", scale_b, SCALES)
    blocks = (ceil_div(k, 128), ceil_div(n, 128))
    # A single block is also a whole tensor, and means the same.
    return blocks != (1, 1) and min(blocks) > 0 and fits(scale_b, blocks) and fits(scale_a, (m, blocks[0]))


@dataclass(slots=True)
class ScaledMM(Operands):
    a: Tensor
    b: Tensor
    scale_a: Tensor
    """float32 [M]; a whole-tensor scale has stride 0."""
    scale_b: Tensor
    """float32 [N], likewise."""
    bias: Tensor | None
    out_dtype: torch.dtype
    fast_accum: bool

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        k, n = self.b.shape
        return self.a, (n, k), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.a.new_empty((self.a.shape[0], self.b.shape[1]), dtype=self.out_dtype),)


_OPERATOR = Operator(
    "scaled_mm",
    ScaledMM,
    "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype, bool fast_accum",
)
