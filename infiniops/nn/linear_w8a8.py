"""The int8 linear layer."""

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..ops.linear_w8a8i8 import linear_w8a8i8
from ..ops.quantize import SMALLEST_SCALE
from .quantized_linear import QuantizedLinear


class LinearW8A8(QuantizedLinear):
    """int8 weights with a scale for each output; activations are quantized to int8 for each token.

    Its state is `weight_packed` (int8 [N, K]), `weight_scale` (float32 [N]) and `bias`.
    """

    scheme = "w8a8"
    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), QuantizationConfig(self.scheme))

    def forward(self, input: Tensor) -> Tensor:
        return linear_w8a8i8(input, self.weight_packed, self.weight_scale, self.bias)

    def dequantize(self) -> Tensor:
        return self.weight_packed * self.weight_scale[:, None]

    def _quantize(self, weight: Tensor, config: QuantizationConfig) -> None:
        weight = weight.float().contiguous()
        scale = (nn.functional.pad(weight.abs(), (0, 1)).amax(dim=1) / 127).clamp(min=SMALLEST_SCALE)  # K may be 0.
        self.register_buffer("weight_packed", (weight / scale[:, None]).round_().to(torch.int8))
        self.register_buffer("weight_scale", scale)
