"""Quantizing activations to 8 bits."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..backend import PLAIN
from .checks import FP8, Checks
from .operator import Operands, Operator

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
"""The scale of a row of zeros."""

LARGEST_CODE = {torch.int8: 127.0, FP8: 448.0}


def quantize_int8(
    x: Tensor, scale: Tensor | None = None, *, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `(q, scale, zero_point)` with `x ≈ q * scale`. Rounding is half to even, and saturates.

    Args:
        x: [..., K].
        scale: one element or [..., 1], returned as it is. Without it each row gets absmax / 127, as float32 [..., 1].
        symmetric: False is not implemented yet, so `zero_point` is None.
    """
    check = Checks("quantize_int8")
    if not symmetric:
        raise check.unsupported("symmetric=False")
    q, scale = _quantize(_INT8, check, x, scale)
    return q, scale, None


def quantize_fp8(x: Tensor, scale: Tensor | None = None, *, block: int | None = None) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` with `x ≈ q * scale` and q in `torch.float8_e4m3fn`. Rounding is half to even, and saturates.

    Args:
        x: [..., K].
        scale: one element or [..., 1], returned as it is. Without it each row gets absmax / 448, as float32 [..., 1].
        block: not implemented yet.
    """
    check = Checks("quantize_fp8")
    check.absent(block=block)
    return _quantize(_FP8, check, x, scale)


def _quantize(operator: Operator, check: Checks, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = check.rows("x", x)
    scale_shape = (*x.shape[:-1], 1)
    given = None if scale is None else check.scale("scale", scale, rows.shape[0], scale_shape)
    q, row_scales = operator(rows, given)
    return q.view(x.shape), row_scales.view(scale_shape) if scale is None else scale


@dataclass(slots=True)
class Quantize(Operands):
    """The outputs are the codes [M, K] and the scales used, float32 [M]."""

    x: Tensor
    """[M, K]."""
    scale: Tensor | None
    """float32 [M], or None for each row's own."""
    dtype: torch.dtype

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        return self.x, (self.x.shape[1],), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        shape = self.x.shape
        return self.x.new_empty(shape, dtype=self.dtype), self.x.new_empty(shape[:1], dtype=torch.float32)


_INT8 = Operator("quantize_int8", partial(Quantize, dtype=torch.int8), "Tensor x, Tensor? scale", results=2)
_FP8 = Operator("quantize_fp8", partial(Quantize, dtype=FP8), "Tensor x, Tensor? scale", results=2)
