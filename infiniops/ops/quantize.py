"""Quantizing activations to 8 bits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..backend import BLOCK_SCALES, NO_OPTIONS, PLAIN, ZERO_POINTS, Call, Elementwise, Plan
from ..formats.block_scales import BLOCK, count_blocks
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import FP8, Checks

Quantizer = Callable[[Call, "Quantize", Tensor, Tensor], None]


@operator
def quantize_int8(
    x: Tensor, scale: Tensor | None = None, *, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `(q, scale, zero_point)` with `x ≈ (q - zero_point) * scale`. Rounding is half to even, and saturates.

    Args:
        x: [..., K].
        scale: one element or [..., 1], returned as it is. Without it each row gets absmax / 127, as float32 [..., 1].
        symmetric: if False, each row's range, widened to hold zero, is spread over [-128, 127], and `zero_point` is
            int32 [..., 1]. Otherwise it is None.
    """
    check = Checks("quantize_int8")
    if symmetric:
        return *_quantize(_INT8, check, x, scale, None), None
    if scale is not None:
        raise ValueError(check.wrong("scale", "None with symmetric=False, which finds each row's own", "a tensor"))
    q, scale, zero_point = _INT8_ASYMMETRIC(check.rows("x", x))
    return q.view(x.shape), scale.view(*x.shape[:-1], 1), zero_point.view(*x.shape[:-1], 1)


@operator
def quantize_fp8(x: Tensor, scale: Tensor | None = None, *, block: int | None = None) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` with `x ≈ q * scale` and q in `torch.float8_e4m3fn`. Rounding is half to even, and saturates.

    Args:
        x: [..., K].
        scale: one element or [..., 1], returned as it is. Without it each row gets absmax / 448, as float32 [..., 1].
        block: 128 gives a scale to each 128 columns, which makes that shape [..., ceil(K/128)].
    """
    check = Checks("quantize_fp8")
    if block not in (None, BLOCK):
        raise ValueError(check.wrong("block", f"None or {BLOCK}", repr(block)))
    return _quantize(_FP8, check, x, scale, block)


def _quantize(
    custom_op: Operator, check: Checks, x: Tensor, scale: Tensor | None, block: int | None
) -> tuple[Tensor, Tensor]:
    rows = check.rows("x", x)
    per_row = count_blocks(rows.shape[1]) if block else 1
    scale_shape = (*x.shape[:-1], per_row)
    given = None if scale is None else check.scale("scale", scale, rows.shape[0] * per_row, scale_shape)
    q, scales = custom_op(rows, given, block)
    return q.view(x.shape), scales.view(scale_shape) if scale is None else scale


@dataclass(slots=True)
class Quantize(Operands):
    """The outputs are the codes [M, K]; the scales used, float32 [M] or [M, blocks]; and any zero points, int32 [M].

    int8 has no NaN, so a row that holds one puts it in its scale, even where the scale is given.
    """

    x: Tensor
    """[M, K]."""
    scale: Tensor | None = None
    """The given scales: float32 and flat, with an element for each scale of the output. None means dynamic scales."""
    block: int | None = None
    dtype: torch.dtype = torch.int8
    symmetric: bool = True

    def describe(self) -> tuple[Tensor, Elementwise, str]:
        return self.x, Elementwise(self.x.shape[1]), PLAIN

    def options(self) -> frozenset[str]:
        return BLOCK_SCALES if self.block else NO_OPTIONS if self.symmetric else ZERO_POINTS

    def allocate(self) -> tuple[Tensor, ...]:
        m, k = self.x.shape
        q = self.x.new_empty((m, k), dtype=self.dtype)
        scale = self.x.new_empty((m, count_blocks(k)) if self.block else (m,), dtype=torch.float32)
        return (q, scale) if self.symmetric else (q, scale, self.x.new_empty((m,), dtype=torch.int32))

    def run(self, call: Call, quantize: Quantizer) -> tuple[Tensor, Tensor]:
        """Run a backend's quantizer, and return the codes and scales for its GEMM."""
        q, scale = self.allocate()
        if scale.numel():
            quantize(call, self, q, scale)
        return q, scale

    def plan(self, plan: Plan, call: Call, quantize: Callable[..., None]) -> tuple[Tensor, Tensor]:
        """Add a backend's quantizer to a plan, and return the workspaces that will hold the codes and scales."""
        q, scale = map(plan.workspace, self.allocate())
        if scale.numel():
            quantize(plan, call, self, q, scale)
        return q, scale


_PARAMETERS = "Tensor x, Tensor? scale, int? block"
_INT8 = Operator("quantize_int8", Quantize, _PARAMETERS, results=2)
_INT8_ASYMMETRIC = Operator("quantize_int8.asymmetric", partial(Quantize, symmetric=False), "Tensor x", results=3)
_FP8 = Operator("quantize_fp8", partial(Quantize, dtype=FP8), _PARAMETERS, results=2)
