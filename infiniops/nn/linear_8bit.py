"""The int8 and fp8 linear layers."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..ops.block_scales import count_blocks
from ..ops.checks import FLOATS, FP8, INTEGERS, SCALES, Checks, fits
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from ..ops.quantize import quantize_int8
from ..ops.scaled_mm import scaled_mm
from .eight_bit_weights import dequantize_weight, quantize_weight, shard_8bit
from .quantized_linear import QuantizedLinear
from .slices import own


class _Linear8Bit(QuantizedLinear):
    weight_packed: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    def dequantize(self) -> Tensor:
        return dequantize_weight(self.weight_packed, self.weight_scale)

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        return shard_8bit(self, dim, rank, world_size)

    @classmethod
    def _from_codes(
        cls, check: Checks, codes: Tensor, scale: Tensor, bias: Tensor | None, input_scale: Tensor | None
    ) -> Self:
        n, k = codes.shape
        blocks = [(count_blocks(n), count_blocks(k))] * (codes.dtype == FP8)
        check.tensor("scale", scale, SCALES)
        scale = scale.float() if fits(scale, *blocks) else check.scale("scale", scale, n, (n,), (n, 1), *blocks)
        layer = cls(k, n, bias=False, device="meta")  # type: ignore[arg-type, call-arg]
        layer.weight_packed, layer.weight_scale = own(codes), own(scale)
        if input_scale is not None:
            layer.input_scale = own(check.scale("input_scale", input_scale, 1))
        if bias is not None:
            check.tensor("bias", bias, FLOATS, (n,))
            layer.bias = nn.Parameter(own(bias), requires_grad=False)
        return layer

    def _quantize(self, slabs: Iterable[Tensor], config: QuantizationConfig) -> None:
        codes, scales = zip(*(quantize_weight(slab, config.scheme) for slab in slabs), strict=True)
        self.register_buffer("weight_packed", torch.cat(codes))
        self.register_buffer("weight_scale", torch.cat(scales))
        self.register_buffer("input_scale", None)
        self.register_buffer("input_zero_point", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in ("input_scale", "input_zero_point"):  # Older pickles lack them.
            self._buffers.setdefault(name, None)


class LinearW8A8(_Linear8Bit):
    """int8 weights with a scale for each output; activations are quantized to int8 for each token.

    Its state is `weight_packed` (int8 [N, K]), `weight_scale` (float32 [N]) and `bias`; with static activations, also
    `input_scale` (float32 [1]) and any `input_zero_point` (int32 [1]).
    """

    schemes = ("w8a8",)
    symmetric_input = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), QuantizationConfig("w8a8"))

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        input_zero_point: Tensor | None = None,
        symmetric_input: bool = True,
    ) -> Self:
        """A layer with its own copies of int8 `codes` [N, K], `scale` (one element, [N] or [N, 1]) and `bias` [N].

        Args:
            input_scale: one element, used in place of each token's own scale.
            input_zero_point: one integer, which goes with `input_scale` and `symmetric_input=False`.
            symmetric_input: if False, activations have a zero point: that one, or else each token's own.
        """
        check = Checks("LinearW8A8.from_codes")
        check.tensor("codes", codes, (torch.int8,), ("N", "K"))
        if (input_zero_point is not None) != (input_scale is not None and not symmetric_input):
            raise ValueError(f"{check.operator}: input_zero_point goes with input_scale and symmetric_input=False")
        layer = cls._from_codes(check, codes, scale, bias, input_scale)
        layer.symmetric_input = symmetric_input
        if input_zero_point is not None:
            layer.input_zero_point = own(check.vector("input_zero_point", input_zero_point, INTEGERS, torch.int32, 1))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        weight, weight_scale, scale = self.weight_packed, self.weight_scale, self.input_scale
        if self.symmetric_input:
            return linear_w8a8i8(input, weight, weight_scale, self.bias, input_scale=scale)
        rows, zero_point = Checks("LinearW8A8").rows("input", input, self.in_features), self.input_zero_point
        if scale is None or zero_point is None:
            q, scale, zero_point = quantize_int8(rows, symmetric=False)
        else:
            q = ((rows.float() / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)
        out = scaled_mm(q, weight.T, scale, weight_scale, self.bias, zero_point_a=zero_point, out_dtype=input.dtype)
        return out.view(*input.shape[:-1], self.out_features)


class LinearFP8(_Linear8Bit):
    """fp8 weights and activations, with scales for each output and token or, with `block_scales`, for each block.

    Its state is `weight_packed` (fp8 [N, K]), `weight_scale` (float32 [N], or [ceil(N/128), ceil(K/128)]) and `bias`;
    with static activations, also `input_scale` (float32 [1]).
    """

    schemes = ("fp8", "fp8_block")
    input_limit: float | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
        *,
        block_scales: bool = False,
    ) -> None:
        config = QuantizationConfig("fp8_block" if block_scales else "fp8")
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), config)

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        input_limit: float | None = None,
    ) -> Self:
        """A layer with its own copies of fp8 `codes` [N, K], `scale` (as `linear_fp8` takes it) and `bias` [N].

        Args:
            input_scale: one element, used in place of the tokens' own scales.
            input_limit: the size at which activations saturate, so that no outlier sets a token's scale.
        """
        check = Checks("LinearFP8.from_codes")
        check.tensor("codes", codes, (FP8,), ("N", "K"))
        layer = cls._from_codes(check, codes, scale, bias, input_scale)
        if input_limit is not None and not check.number("input_limit", input_limit) > 0:
            raise ValueError(check.wrong("input_limit", "positive", input_limit))
        layer.input_limit = input_limit
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if self.input_limit is not None:
            limit = min(self.input_limit, torch.finfo(input.dtype).max)
            input = input.clamp(-limit, limit)
        return linear_fp8(input, self.weight_packed, self.weight_scale, self.bias, input_scale=self.input_scale)
