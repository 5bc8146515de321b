"""The int8 and fp8 linear layers."""

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from .eight_bit_weights import dequantize_weight, quantize_weight
from .quantized_linear import QuantizedLinear


class _Linear8Bit(QuantizedLinear):
    weight_packed: Tensor
    weight_scale: Tensor

    def dequantize(self) -> Tensor:
        return dequantize_weight(self.weight_packed, self.weight_scale)

    def _quantize(self, weight: Tensor, config: QuantizationConfig) -> None:
        codes, scale = quantize_weight(weight, config.scheme)
        self.register_buffer("weight_packed", codes)
        self.register_buffer("weight_scale", scale)


class LinearW8A8(_Linear8Bit):
    """int8 weights with a scale for each output; activations are quantized to int8 for each token.

    Its state is `weight_packed` (int8 [N, K]), `weight_scale` (float32 [N]) and `bias`.
    """

    schemes = ("w8a8",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), QuantizationConfig("w8a8"))

    def forward(self, input: Tensor) -> Tensor:
        return linear_w8a8i8(input, self.weight_packed, self.weight_scale, self.bias)


class LinearFP8(_Linear8Bit):
    """fp8 weights and activations, with scales for each output and token or, with `block_scales`, for each block.

    Its state is `weight_packed` (fp8 [N, K]), `weight_scale` (float32 [N], or [ceil(N/128), ceil(K/128)]) and `bias`.
    """

    schemes = ("fp8", "fp8_block")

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

    def forward(self, input: Tensor) -> Tensor:
        return linear_fp8(input, self.weight_packed, self.weight_scale, self.bias)
