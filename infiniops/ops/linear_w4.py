"""The linear layer with 4-bit weights."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..w4_weight import W4Weight
from .checks import Checks
from .operator import Operands, Operator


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
        activation: "int8" is not implemented yet.
    """
    check = Checks("linear_w4")
    if not isinstance(weight, W4Weight):
        raise TypeError(check.wrong("weight", "a W4Weight", type(weight).__name__))
    if activation not in (None, "int8"):
        raise ValueError(check.wrong("activation", "None or 'int8'", repr(activation)))
    check.absent(activation=activation)
    n, k = weight.shape
    rows = check.rows("input", input, k)
    check.on_device("weight", weight.device)
    bias = check.bias(bias, n)
    shape = (*input.shape[:-1], n)
    check.out(out, input.dtype, shape)
    parts = (weight.codes, weight.scales, weight.zeros, n, weight.group_size, weight.layout)
    return _OPERATOR.result(rows, *parts, bias, shape=shape, flat=(rows.shape[0], n), out=out)


@dataclass(slots=True)
class LinearW4A16(Operands):
    input: Tensor
    """[M, K]."""
    weight: W4Weight
    bias: Tensor | None

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        return self.input, self.weight.shape, self.weight.layout

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)

    def unpacked(self) -> Self:
        return replace(self, weight=self.weight.unpack())


def _gather(
    input: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, n: int, group: int, layout: str, bias: Tensor | None
) -> LinearW4A16:
    return LinearW4A16(input, W4Weight(codes, scales, zeros, (n, input.shape[1]), group, layout), bias)


_OPERATOR = Operator(
    "linear_w4",
    _gather,
    "Tensor input, Tensor codes, Tensor scales, Tensor zeros, SymInt n, SymInt group_size, str layout, Tensor? bias",
)
