"""The residual addition and the RMS norm that follows it."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..backend import PLAIN, Elementwise
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import ACTIVATIONS, Checks


@operator
def add_rms_norm(
    residual: Tensor, addend: Tensor | None, weight: Tensor, *, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return `(normed, total)`: `total = residual + addend`, and `normed = total / sqrt(mean(total²) + eps) * weight`.

    `total` is rounded to its dtype before the norm sees it. The norm is computed in float32 and rounded once.

    Args:
        residual: [..., K].
        addend: of the same shape and dtype. With None, `total` is `residual` itself.
        weight: [K].
        eps: added to each row's mean square.
    """
    check = Checks("add_rms_norm")
    rows = check.rows("residual", residual)
    check.tensor("weight", weight, ACTIVATIONS, (rows.shape[1],))
    eps = check_eps(check, eps)
    if addend is None:
        return _NORM.result(rows, None, weight, eps, shape=residual.shape, flat=rows.shape, out=None), residual
    check.tensor("addend", addend, (residual.dtype,), residual.shape)
    normed, total = _ADD_AND_NORM(rows, check.rows("addend", addend), weight, eps)
    return (normed, total) if residual.ndim == 2 else (normed.view(residual.shape), total.view(residual.shape))


def check_eps(check: Checks, eps: float) -> float:
    if not 0 <= check.number("eps", eps) < math.inf:
        raise ValueError(check.wrong("eps", "finite and 0 or more", eps))
    return float(eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute the RMSNorm in float32. This is its reference definition."""
    x = x.float()
    return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt() * weight


@dataclass(slots=True)
class AddRMSNorm(Operands):
    """The outputs are the normed tokens and, only where there is an addend, the total. Both are [M, K]."""

    residual: Tensor
    """[M, K]."""
    addend: Tensor | None
    """[M, K], in the residual's dtype."""
    weight: Tensor
    """[K] in float16, bfloat16 or float32, as the caller gave it."""
    eps: float

    def describe(self) -> tuple[Tensor, Elementwise, str]:
        return self.residual, Elementwise(self.residual.shape[1]), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return tuple(self.residual.new_empty(self.residual.shape) for _ in range(1 if self.addend is None else 2))


_PARAMETERS = "Tensor residual, Tensor? addend, Tensor weight, float eps"
_NORM = Operator("add_rms_norm", AddRMSNorm, _PARAMETERS)
_ADD_AND_NORM = Operator("add_rms_norm.with_addend", AddRMSNorm, _PARAMETERS, results=2)
