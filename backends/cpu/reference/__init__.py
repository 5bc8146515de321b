"""The definition of each operator, in plain PyTorch. It runs on any device and never waits for one.

Products are written with `out=`, which autocast leaves in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BASELINE,
    BLOCK_SCALES,
    INT8_ACTIVATIONS,
    ZERO_POINTS,
    Call,
    Implementation,
    Registry,
    scheme_options,
)
from infiniops.formats.block_scales import BLOCK, spread
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE, saturate
from infiniops.formats.schemes import FORMATS
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.linear import Linear
from infiniops.ops.linear_8bit import quantize_then_multiply
from infiniops.ops.linear_w4 import LinearW4A16
from infiniops.ops.quantize import Quantize
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.ops.write_kv_cache import WriteKVCache

from .attention import attention_decode
from .elementwise import add_rms_norm, rotate_and_cache, silu_mul


def quantize(call: Call, operands: Quantize, q: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> None:
    x, (m, k) = operands.x.float(), q.shape
    if operands.scale is not None:
        scale.copy_(operands.scale.view_as(scale))
    else:
        spans = pad(x, (0, -k % BLOCK)).reshape(m, -1, BLOCK) if operands.block else pad(x, (0, 1))
        above, below = spans.amax(dim=-1).clamp(min=0), (-spans).amax(dim=-1).clamp(min=0)
        # A GPU divides by a number through its reciprocal, which rounds twice; by a tensor, it divides.
        steps = torch.full_like(scale, LARGEST_CODE[q.dtype] if zero_point is None else 255)
        found = torch.maximum(above, below) / steps if zero_point is None else above / steps + below / steps
        scale.copy_(found.clamp(min=SMALLEST_SCALE))
        if zero_point is not None:
            zero_point.copy_(saturate((below / scale).round() - 128, torch.int8))
    x_steps = x / (spread(scale, k) if operands.block else scale[:, None])
    q.copy_(saturate(x_steps if zero_point is None else x_steps.round() + zero_point[:, None], q.dtype))
    if operands.scale is not None and q.dtype == torch.int8:
        scale.masked_fill_(x.isnan().any(dim=1), torch.nan)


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
    product = torch.empty_like(out.zero_())
    for group in range(len(ends)):
        scaled_mm(call, operands.group(group, slice(None)), product)
        out.copy_(product.where(group_of_row == group, out))


def linear(call: Call, operands: Linear, out: Tensor) -> None:
    out.copy_(_biased(_matmul(operands.input, operands.weight.dequantize().T), operands.bias))


def linear_w4(call: Call, operands: LinearW4A16, out: Tensor) -> None:
    x, scale = operands.tokens(call, quantize)
    result = _matmul(x, operands.weight.stored.dequantize().T)
    out.copy_(_biased(result if scale is None else result * scale[:, None], operands.bias))


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    operands.write_by_indexing()


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a.float(), b.float(), out=a.new_empty(0, dtype=torch.float32))


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias


_DEFINITIONS: dict[str, Callable[..., None]] = {
    "quantize_int8": quantize,
    "quantize_fp8": quantize,
    "scaled_mm": scaled_mm,
    "linear_w8a8i8": quantize_then_multiply(quantize, scaled_mm),
    "linear_fp8": quantize_then_multiply(quantize, scaled_mm),
    "grouped_scaled_mm": grouped_scaled_mm,
    "linear_w4": linear_w4,
    "linear": linear,
    "attention_decode": attention_decode,
    "write_kv_cache": write_kv_cache,
    "add_rms_norm": add_rms_norm,
    "silu_mul": silu_mul,
    "rotate_and_cache": rotate_and_cache,
}
REGISTRY = Registry(
    {name: Implementation(run, rank=lambda call: BASELINE) for name, run in _DEFINITIONS.items()},
    options=BLOCK_SCALES | ZERO_POINTS | ACT_ORDER | INT8_ACTIVATIONS | ATTENTION_OPTIONS | scheme_options(*FORMATS),
)
