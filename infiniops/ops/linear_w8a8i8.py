"""The linear layer with int8 weights and int8 activations."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import PLAIN, Call
from .checks import Checks
from .operator import Operands, Operator
from .quantize import Quantize
from .scaled_mm import ScaledMM


def linear_w8a8i8(
    input: Tensor,
    weight_packed: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
) -> Tensor:
    """Quantize each token of `input` to int8 and multiply by an int8 weight. The result has the input's dtype.

    Args:
        input: [..., K].
        weight_packed: int8 [N, K].
        weight_scale: one element, [N] or [N, 1].
        bias: [N].
        out: [..., N], to fill and return.
        input_scale: one element, used in place of each token's own scale.
    """
    check = Checks("linear_w8a8i8")
    check.tensor("weight_packed", weight_packed, (torch.int8,), ("N", "K"))
    n, k = weight_packed.shape
    rows = check.rows("input", input, k)
    m, shape = rows.shape[0], (*input.shape[:-1], n)
    weight_scale = check.scale("weight_scale", weight_scale, n, (n,), (n, 1))
    input_scale = None if input_scale is None else check.scale("input_scale", input_scale, m)
    bias = check.bias(bias, n)
    check.out(out, input.dtype, shape)
    return _OPERATOR.result(rows, weight_packed, weight_scale, bias, input_scale, shape=shape, flat=(m, n), out=out)


@dataclass(slots=True)
class LinearW8A8I8(Operands):
    input: Tensor
    """[M, K]."""
    weight: Tensor
    weight_scale: Tensor
    """float32 [N]."""
    bias: Tensor | None
    input_scale: Tensor | None
    """float32 [M]."""

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        return self.input, tuple(self.weight.shape), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)


def quantize_then_multiply(
    quantize: Callable[[Call, Quantize, Tensor, Tensor], None], multiply: Callable[[Call, ScaledMM, Tensor], None]
) -> Callable[[Call, LinearW8A8I8, Tensor], None]:
    """A backend's `linear_w8a8i8`, made of its own quantizer and its own `scaled_mm`."""

    def run(call: Call, operands: LinearW8A8I8, out: Tensor) -> None:
        tokens = Quantize(operands.input, operands.input_scale, torch.int8)
        q, scale = tokens.allocate()
        quantize(call, tokens, q, scale)
        product = ScaledMM(q, operands.weight.T, scale, operands.weight_scale, operands.bias, out.dtype, False)
        multiply(call, product, out)

    return run


_OPERATOR = Operator(
    "linear_w8a8i8", LinearW8A8I8, "Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? input_scale"
)
