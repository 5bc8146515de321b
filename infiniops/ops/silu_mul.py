"""The gated activation of a SwiGLU block."""

from dataclasses import dataclass

from torch import Tensor

from ..backend import PLAIN, Elementwise
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import Checks


@operator
def silu_mul(gate: Tensor, up: Tensor, out: Tensor | None = None) -> Tensor:
    """`gate * sigmoid(gate) * up`, computed in float32 and rounded once.

    Args:
        gate: [..., N], such as one half of a joined gate and up projection.
        up: of the same shape and dtype.
        out: likewise, to fill and return.
    """
    check = Checks("silu_mul")
    rows = check.rows("gate", gate)
    check.tensor("up", up, (gate.dtype,), gate.shape)
    check.out(out, gate.dtype, gate.shape)
    return _OPERATOR.result(rows, check.rows("up", up), shape=gate.shape, flat=rows.shape, out=out)


@dataclass(slots=True)
class SiluMul(Operands):
    gate: Tensor
    """[M, N]."""
    up: Tensor
    """[M, N], with strides of its own."""

    def describe(self) -> tuple[Tensor, Elementwise, str]:
        return self.gate, Elementwise(self.gate.shape[1]), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.gate.new_empty(self.gate.shape),)


_OPERATOR = Operator("silu_mul", SiluMul, "Tensor gate, Tensor up")
