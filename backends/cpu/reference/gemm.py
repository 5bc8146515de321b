"""The definitions of the GEMMs. Each `matmul` is written with `out=`, which autocast leaves in float32."""

from collections.abc import Callable

import torch
from torch import Tensor

from infiniops.backend import (
    Call,
)
from infiniops.formats.block_scales import spread
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.linear import Linear
from infiniops.ops.linear_8bit import quantize_then_multiply
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.scaled_mm import ScaledMM

from .quantizers import quantize


def scaled_mm(call: Call, operands: ScaledMM, out: Tensor) -> None:
    a, b, (k, n) = operands.a.float(), operands.b.float(), operands.b.shape
    if operands.zero_point_a is not None:
        a = a - operands.zero_point_a[:, None]
    if operands.blocked:
        result = _matmul(a * spread(operands.scale_a, k), b * spread(operands.scale_b, k, n))
    else:
        result = _matmul(a, b) * operands.scale_a[:, None] * operands.scale_b
    out.copy_(_biased(result, operands.bias))


def grouped_scaled_mm(call: Call, operands: GroupedScaledMM, out: Tensor) -> None:
    """Every group multiplies every row and keeps its own, since to slice by the sizes would wait for the device."""
    ends = operands.m_sizes.clamp(0, len(out)).cumsum(dim=0)
    group_of_row = (torch.arange(len(out), device=out.device)[:, None] >= ends).sum(dim=1, keepdim=True)
    result = torch.empty_like(out.zero_())
    for group in range(len(ends)):
        scaled_mm(call, operands.group(group, slice(None)), result)
        out.copy_(result.where(group_of_row == group, out))


def linear(call: Call, operands: Linear, out: Tensor) -> None:
    out.copy_(_biased(_matmul(operands.input, operands.weight.dequantize().T), operands.bias))


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x, scale = operands.tokens(call, quantize)
    result = _matmul(x, operands.weight.stored.dequantize().T)
    out.copy_(_biased(result if scale is None else result * scale[:, None], operands.bias))


LINEAR_OPERATORS: dict[str, Callable[..., None]] = {
    "linear_w8a8i8": quantize_then_multiply(quantize, scaled_mm),
    "linear_fp8": quantize_then_multiply(quantize, scaled_mm),
    "linear_w4": linear_w4,
    "linear": linear,
}
"""The operators that `linear` runs as."""


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a.float(), b.float(), out=a.new_empty(0, dtype=torch.float32))


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias
