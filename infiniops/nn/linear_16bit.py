"""The product of float32 tokens with a weight in bfloat16 or float16, which PyTorch would have to widen first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import PLAIN, Call, Gemm, scheme_options
from ..device import describe_device
from ..runtime.dispatch import forced_backend, is_served
from ..runtime.operands import Operands
from ..runtime.operator import Operator

_OPTIONS = scheme_options("16-bit")


def linear_16bit(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear(input, weight.float(), bias)`, for arguments that the caller has checked."""
    rows = input.reshape(-1, input.shape[-1])
    result: Tensor = _OPERATOR(rows, weight, bias)
    return result.view(*input.shape[:-1], weight.shape[0])


def has_16bit_kernel(weight: Tensor) -> bool:
    """Whether a backend serves `linear_16bit` on the weight's device. A forced one may not."""
    call = Call("linear", describe_device(weight.device), torch.float32, 1, Gemm(*weight.shape), PLAIN, _OPTIONS)
    return is_served(call, forced_backend())


@dataclass(slots=True)
class Linear16Bit(Operands):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def describe(self) -> tuple[Tensor, Gemm, str]:
        return self.input, Gemm(*self.weight.shape), PLAIN

    def options(self) -> frozenset[str]:
        return _OPTIONS

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)


_OPERATOR = Operator("_linear_16bit", Linear16Bit, "Tensor input, Tensor weight, Tensor? bias")
_OPERATOR.name = "linear"  # Backends see it as that operator, with an option that only the CPU's claims.
