"""The linear layers with 8-bit weights and 8-bit activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backend import BLOCK_SCALES, NO_OPTIONS, PLAIN, Call, Gemm
from ..formats.block_scales import BLOCK, count_blocks
from ..formats.eight_bit import EightBitWeight
from ..runtime.operands import Operands
from ..runtime.operator import Operator, operator
from ..utils.checks import FP8, SCALES, Checks, fits
from .quantize import Quantize, Quantizer
from .scaled_mm import ScaledMM


@operator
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
    return _linear(_INT8, torch.int8, input, weight_packed, weight_scale, bias, out, input_scale, False)


@operator
def linear_fp8(
    input: Tensor,
    weight_packed: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Quantize each token of `input` to fp8 and multiply by an fp8 weight. The result has the input's dtype.

    Args:
        input: [..., K].
        weight_packed: fp8 [N, K].
        weight_scale: one element, [N] or [N, 1]; or [ceil(N/128), ceil(K/128)], and then tokens too get a scale for
            each 128 columns.
        bias: [N].
        out: [..., N], to fill and return.
        input_scale: one element, used in place of the tokens' own scales.
        fast_accum: allow the tensor cores' reduced-precision accumulator over all of K.
    """
    return _linear(_FP8, FP8, input, weight_packed, weight_scale, bias, out, input_scale, fast_accum)


def _linear(
    custom_op: Operator,
    code: torch.dtype,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    input_scale: Tensor | None,
    fast_accum: bool,
) -> Tensor:
    check = Checks(custom_op.name)
    check.tensor("weight_packed", weight, (code,), ("N", "K"))
    n, k = weight.shape
    rows = check.rows("input", input, k)
    m, shape, blocks = rows.shape[0], (*input.shape[:-1], n), (count_blocks(n), count_blocks(k))
    if code == FP8 and isinstance(scale, Tensor) and blocks != (1, 1) and fits(scale, blocks):
        check.tensor("weight_scale", scale, SCALES)
        scale, token_scales = scale.float(), m * blocks[1]
    else:
        scale, token_scales = check.scale("weight_scale", scale, n, (n,), (n, 1), *[blocks] * (code == FP8)), m
    input_scale = None if input_scale is None else check.scale("input_scale", input_scale, token_scales)
    bias = check.bias(bias, n)
    check.out(out, input.dtype, shape)
    return custom_op.result(rows, weight, scale, bias, input_scale, fast_accum, shape=shape, flat=(m, n), out=out)


def lower_8bit(weight: EightBitWeight, bias: Tensor | None) -> tuple[Operator, tuple[Any, ...]]:
    """Return the registered operator for a weight, and its arguments after the input."""
    scale = weight.scale
    if scale.shape == (1, 1):  # As in `linear_fp8`, the scale of a lone block serves as the scale of each output.
        scale = scale[0].expand(weight.shape[0])
    return _INT8 if weight.code_dtype == torch.int8 else _FP8, (weight.packed, scale, bias, None, False)


@dataclass(slots=True)
class Linear8Bit(Operands):
    input: Tensor
    """[M, K]."""
    weight: Tensor
    weight_scale: Tensor
    """float32 [N], or with two dimensions for blocks."""
    bias: Tensor | None
    input_scale: Tensor | None
    """The given scales of the tokens, in the form of `Quantize.scale`."""
    fast_accum: bool

    def describe(self) -> tuple[Tensor, Gemm, str]:
        return self.input, Gemm(*self.weight.shape), PLAIN

    def options(self) -> frozenset[str]:
        return BLOCK_SCALES if self.weight_scale.ndim == 2 else NO_OPTIONS

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.input.new_empty((self.input.shape[0], self.weight.shape[0])),)

    def quantization(self) -> Quantize:
        """Return the operands of the first step, which quantizes the tokens."""
        return Quantize(self.input, self.input_scale, BLOCK if self.weight_scale.ndim == 2 else None, self.weight.dtype)

    def gemm(self, q: Tensor, scale: Tensor) -> ScaledMM:
        """Return the operands of the second step, the GEMM, given the results of the first."""
        weight_scale = self.weight_scale.T if self.weight_scale.ndim == 2 else self.weight_scale
        return ScaledMM(q, self.weight.T, scale, weight_scale, self.input.dtype, self.fast_accum, self.bias)


def quantize_then_multiply(
    quantize: Quantizer, multiply: Callable[[Call, ScaledMM, Tensor], None]
) -> Callable[[Call, Linear8Bit, Tensor], None]:
    """Build a backend's `linear_w8a8i8` or `linear_fp8` from its own quantizer and its own `scaled_mm`."""

    def run(call: Call, operands: Linear8Bit, out: Tensor) -> None:
        multiply(call, operands.gemm(*operands.quantization().run(call, quantize)), out)

    return run


_PARAMETERS = "Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? input_scale, bool fast_accum"
_INT8 = Operator("linear_w8a8i8", Linear8Bit, _PARAMETERS)
_FP8 = Operator("linear_fp8", Linear8Bit, _PARAMETERS)
