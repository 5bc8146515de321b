"""The linear layer with 4-bit weights."""

from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from ..backend import ACT_ORDER, INT8_ACTIVATIONS, NO_OPTIONS, Call, Gemm
from ..formats.integer.act_order import take_columns
from ..formats.w4 import W4Weight
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import Checks
from ..utils.weight_checks import check_linear
from .quantize import Quantize, Quantizer


@operator
def linear_w4(
    input: Tensor,
    weight: W4Weight,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`input @ weight.dequantize().T + bias` in the input's dtype, without ever expanding the weight.

    Args:
        input: [..., K].
        weight: [N, K]; `weight.prepack()` is the fastest.
        bias: [N].
        out: [..., N], to fill and return.
        activation: "int8" first quantizes each token as `quantize_int8` does (W4A8).
    """
    check = Checks("linear_w4")
    if not isinstance(weight, W4Weight):
        raise TypeError(check.wrong("weight", "a W4Weight", type(weight).__name__))
    check_activation(check.operator, activation)
    rows, bias, shape = check_linear(check, input, weight.shape, weight.device, bias, out)
    custom_op, arguments = lower_w4(weight, bias, activation)
    return custom_op.result(rows, *arguments, shape=shape, flat=(rows.shape[0], shape[-1]), out=out)


def lower_w4(weight: W4Weight, bias: Tensor | None, activation: str | None) -> tuple[Operator, tuple[Any, ...]]:
    """Return the registered operator, and its arguments after the input."""
    parts = (weight.codes, weight.scales, weight.zeros, weight.shape[0], weight.group_size, weight.layout)
    return _OPERATOR, (*parts, bias, weight.order, activation)


def check_activation(caller: str, activation: str | None) -> None:
    if activation not in (None, "int8"):
        raise ValueError(f"{caller}: activation must be None or 'int8', got {activation!r}")


@dataclass(slots=True)
class LinearW4A16(Operands):
    input: Tensor
    """[M, K]."""
    weight: W4Weight
    bias: Tensor | None
    activation: str | None = None
    """With "int8" the result is `(q @ weight.T) * scale + bias`, for the `q` and `scale` of `quantize_int8(input)`."""

    def describe(self) -> tuple[Tensor, Gemm, str]:
        return self.input, Gemm(*self.weight.stored.shape), self.weight.layout

    def options(self) -> frozenset[str]:
        options = NO_OPTIONS if self.weight.order is None else ACT_ORDER
        return options | INT8_ACTIVATIONS if self.activation else options

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)

    def unpacked(self) -> Self:
        return replace(self, weight=self.weight.unpack())

    def tokens(self, call: Call, quantize: Quantizer) -> tuple[Tensor, Tensor | None]:
        """Return the tokens [M, K'] that multiply `weight.stored`, and their scales.

        With int8 activations they come from the backend's `quantize`, and the scales are [M]. Otherwise the scales are
        None.
        """
        x = self.input if self.weight.order is None else take_columns(self.input, self.weight.order)
        return Quantize(x).run(call, quantize) if self.activation else (x, None)


def _gather(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    n: int,
    group_size: int,
    layout: str,
    bias: Tensor | None,
    order: Tensor | None = None,
    activation: str | None = None,
) -> LinearW4A16:
    weight = W4Weight(codes, scales, zeros, (n, input.shape[1]), group_size, layout, order)
    return LinearW4A16(input, weight, bias, activation)


_OPERATOR = Operator(
    "linear_w4",
    _gather,
    "Tensor input, Tensor codes, Tensor scales, Tensor zeros, SymInt n, SymInt group_size, str layout, Tensor? bias",
    optional="Tensor? order=None, str? activation=None",
)
