"""The linear layer for a weight of any format.

A scheme that has an operator of its own, such as `linear_w4`, runs as that operator, on its kernels and layouts. Any
other scheme runs as `torch.ops.infiniops.linear`, which leaves the activations in floating point. A backend claims a
scheme for that operator with `options=scheme_options(scheme)`, and the reference serves them all by dequantizing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from ..backend import ACT_ORDER, NO_OPTIONS, Call, Gemm, QuantizedWeight, scheme_options
from ..formats.schemes import FORMATS
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import Checks
from ..utils.weight_checks import check_linear
from .linear_8bit import lower_8bit
from .linear_w4 import lower_w4


@operator
def linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`input @ weight.dequantize().T + bias` in the input's dtype. The input is quantized if the scheme says so.

    Args:
        input: [..., K].
        weight: [N, K], of any scheme; `weight.prepack()` is the fastest.
        bias: [N].
        out: [..., N], to fill and return.
    """
    check = Checks("linear")
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(check.wrong("weight", "a QuantizedWeight, as from quantize_weight", type(weight).__name__))
    rows, bias, shape = check_linear(check, input, weight.shape, weight.device, bias, out)
    custom_op, arguments = _LOWERINGS.get(weight.scheme, _lower_generic)(weight, bias)
    result: Tensor = custom_op.result(rows, *arguments, shape=shape, flat=(rows.shape[0], shape[-1]), out=out)
    return result


@dataclass(slots=True)
class Linear(Operands):
    input: Tensor
    """[M, K]."""
    weight: QuantizedWeight
    """[N, K], of a scheme that the implementation claims. It has an `order` only if that claims `ACT_ORDER` too."""
    bias: Tensor | None

    def describe(self) -> tuple[Tensor, Gemm, str]:
        return self.input, Gemm(*self.weight.stored.shape), self.weight.layout

    def options(self) -> frozenset[str]:
        return scheme_options(self.weight.scheme) | (NO_OPTIONS if self.weight.stored is self.weight else ACT_ORDER)

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)

    def unpacked(self) -> Self:
        return replace(self, weight=self.weight.unpack())


def lower_linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> tuple[Call, Operands]:
    """The call and the operands that a backend gets for `linear` on checked arguments, with an input [M, K]."""
    custom_op, arguments = _LOWERINGS.get(weight.scheme, _lower_generic)(weight, bias)
    prepared: tuple[Call, Operands] = custom_op.prepare(input, *arguments)
    return prepared


def weight_parameters(name: str) -> str:
    """A weight's part of a schema, which cannot hold the weight itself.

    Each tensor is a parameter of its own, because the checks for aliasing and gradients do not look inside a list.
    """
    tensors = (f"Tensor? {name}_tensor{index}" for index in range(QuantizedWeight.MOST_TENSORS))
    return f"str {name}_layout, SymInt[] {name}_settings, {', '.join(tensors)}"


def weight_arguments(weight: QuantizedWeight) -> tuple[Any, ...]:
    """The arguments for `weight_parameters`."""
    tensors = [getattr(weight, name) for name in weight.tensor_fields]
    settings = [int(getattr(weight, name)) for name in weight.setting_fields]
    return weight.layout, settings, *tensors, *[None] * (QuantizedWeight.MOST_TENSORS - len(tensors))


def gather_weight(
    scheme: str, shape: tuple[int, ...], layout: str, settings: Sequence[int], *tensors: Tensor | None
) -> QuantizedWeight:
    """The inverse of `weight_arguments`."""
    kind = FORMATS[scheme]
    return kind.from_fields(shape, layout, tensors[: len(kind.tensor_fields)], settings)


def _lower_generic(weight: QuantizedWeight, bias: Tensor | None) -> tuple[Operator, tuple[Any, ...]]:
    return _OPERATOR, (bias, weight.scheme, weight.shape[0], *weight_arguments(weight))


def _gather(input: Tensor, bias: Tensor | None, scheme: str, n: int, *weight: Any) -> Linear:
    return Linear(input, gather_weight(scheme, (n, input.shape[1]), *weight), bias)


_OPERATOR = Operator(
    "linear", _gather, f"Tensor input, Tensor? bias, str scheme, SymInt n, {weight_parameters('weight')}"
)

_LOWERINGS: dict[str, Callable[[Any, Tensor | None], tuple[Operator, tuple[Any, ...]]]] = {
    "w8a8": lower_8bit,
    "fp8": lower_8bit,
    "fp8_block": lower_8bit,
    "w4a16": lambda weight, bias: lower_w4(weight, bias, None),
    "w4a8": lambda weight, bias: lower_w4(weight, bias, "int8"),
}
"""For each scheme with an operator of its own, that operator and its arguments after the input."""
