"""The first GEMM of a pre-norm block, with the residual addition and the norm before it, and the gate after it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import ACT_ORDER, FLOAT_WEIGHTS, NO_OPTIONS, PLAIN, SILU_GATE, Gemm, QuantizedWeight, scheme_options
from ..runtime.operands import FusedOperands
from ..runtime.operator import Operator, operator, to_be_written
from ..utils.checks import ACTIVATIONS, Checks
from .add_rms_norm import add_rms_norm, check_eps
from .linear import gather_weight, linear, weight_arguments, weight_parameters
from .silu_mul import silu_mul


@operator
def add_rms_norm_linear(
    residual: Tensor,
    addend: Tensor,
    norm_weight: Tensor,
    weight: QuantizedWeight | Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(linear(normed, weight, bias), total)`, for the `(normed, total)` of `add_rms_norm`.

    A few tokens take one kernel where a backend has it. Any other call runs as the separate operators.

    Args:
        residual: [..., K].
        addend: of the same shape and dtype.
        norm_weight: [K].
        weight: [N, K], of any scheme, or a tensor of the residual's dtype.
        bias: [N]. With a tensor as the weight, it has that tensor's dtype.
        eps: added to each row's mean square.
        gated: return `silu_mul` of the result's two halves, [..., N / 2]. The weight has the gate's rows first.
    """
    check = Checks("add_rms_norm_linear")
    rows = check.rows("residual", residual)
    k = rows.shape[1]
    check.tensor("addend", addend, (residual.dtype,), residual.shape)
    check.tensor("norm_weight", norm_weight, ACTIVATIONS, (k,))
    stored = _check_weight(check, weight, bias, residual.dtype, k)
    n = weight.shape[0]
    if not isinstance(gated, bool):
        raise TypeError(check.wrong("gated", "True or False", type(gated).__name__))
    if gated and n % 2:
        raise ValueError(check.wrong("weight", "of an even number of rows, as it is gated", list(weight.shape)))
    tensors = rows, check.rows("addend", addend), norm_weight, check.bias(bias, n)
    out, total = _OPERATOR(*tensors, check_eps(check, eps), gated, n, *stored)
    if residual.ndim == 2:
        return out, total
    return out.view(*residual.shape[:-1], out.shape[1]), total.view(residual.shape)


def _check_weight(check: Checks, weight: Any, bias: Tensor | None, dtype: torch.dtype, k: int) -> tuple[Any, ...]:
    """Return the weight's part of the custom op's arguments. A tensor has no scheme."""
    if isinstance(weight, Tensor):
        check.tensor("weight", weight, (dtype,), ("N", k))
        if bias is not None:
            check.tensor("bias", bias, (dtype,))
        return None, PLAIN, [], weight, *[None] * (QuantizedWeight.MOST_TENSORS - 1)
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(check.wrong("weight", "a QuantizedWeight or a tensor", type(weight).__name__))
    if weight.shape[1:] != (k,):
        raise ValueError(check.wrong("weight", f"of shape [N, {k}]", list(weight.shape)))
    check.on_device("weight", weight.device)
    return weight.scheme, *weight_arguments(weight)


@dataclass(slots=True)
class AddRMSNormLinear(FusedOperands):
    """The outputs are the result, [M, N] or [M, N / 2], and the total, [M, K]."""

    residual: Tensor
    """[M, K]."""
    addend: Tensor
    norm_weight: Tensor
    bias: Tensor | None
    eps: float
    gated: bool
    weight: QuantizedWeight | Tensor
    """[N, K]. An implementation claims tensors with `FLOAT_WEIGHTS`, and schemes as it does for `linear`."""

    def describe(self) -> tuple[Tensor, Gemm, str]:
        return self.residual, Gemm(*self.weight.shape), PLAIN if isinstance(self.weight, Tensor) else self.weight.layout

    def options(self) -> frozenset[str]:
        weight, gate = self.weight, SILU_GATE if self.gated else NO_OPTIONS
        if isinstance(weight, Tensor):
            return gate | FLOAT_WEIGHTS
        return gate | scheme_options(weight.scheme) | (NO_OPTIONS if weight.stored is weight else ACT_ORDER)

    def allocate(self) -> tuple[Tensor, ...]:
        shape = self.residual.shape[0], self.weight.shape[0] // (1 + self.gated)
        return self.residual.new_empty(shape), self.residual.new_empty(self.residual.shape)

    def run_unfused(self) -> tuple[Tensor, ...]:
        normed, total = add_rms_norm(self.residual, self.addend, self.norm_weight, eps=self.eps)
        if isinstance(self.weight, Tensor):
            with torch.autocast(normed.device.type, enabled=False):
                out = torch.nn.functional.linear(to_be_written(normed), self.weight, self.bias)
        else:
            out = linear(normed, self.weight, self.bias)
        half = out.shape[1] // 2
        return silu_mul(out[:, :half], out[:, half:]) if self.gated else out, total


def _gather(
    residual: Tensor,
    addend: Tensor,
    norm_weight: Tensor,
    bias: Tensor | None,
    eps: float,
    gated: bool,
    n: int,
    scheme: str | None,
    *stored: Any,
) -> AddRMSNormLinear:
    weight = stored[2] if scheme is None else gather_weight(scheme, (n, residual.shape[1]), *stored)
    return AddRMSNormLinear(residual, addend, norm_weight, bias, eps, gated, weight)


_OPERATOR = Operator(
    "add_rms_norm_linear",
    _gather,
    "Tensor residual, Tensor addend, Tensor norm_weight, Tensor? bias, float eps, bool gated, SymInt n, str? scheme, "
    + weight_parameters("weight"),
    results=2,
)
