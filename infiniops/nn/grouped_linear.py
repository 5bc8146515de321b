"""A mixture-of-experts layer's stacked 8-bit weights."""

from typing import Self

import torch
from torch import Tensor

from ..config import ConfigLike
from ..device import DeviceLike
from ..formats.block_scales import BLOCK
from ..formats.eight_bit import dequantize_weight, quantize_weight
from ..formats.w4 import check_weight
from ..ops.grouped_scaled_mm import grouped_scaled_mm
from ..ops.quantize import quantize_fp8, quantize_int8
from ..utils.checks import ACTIVATIONS, FLOATS, Checks
from .eight_bit_slices import shard_8bit
from .quantized_module import QuantizedModule


class GroupedLinear(QuantizedModule):
    """One linear layer without a bias for each expert. It is built by hand: `quantize_` leaves experts alone.

    A new one holds zeros. Its state is `weight_packed` [G, N, K] and `weight_scale`, as in `LinearW8A8` or `LinearFP8`
    with a leading G.
    """

    schemes = ("fp8", "fp8_block", "w8a8")
    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        config: ConfigLike | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> None:
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.scheme = self._load_config("GroupedLinear", config).scheme
        shapes = quantize_weight(torch.empty(groups, out_features, in_features, device="meta"), self.scheme)
        for name, like in zip(("weight_packed", "weight_scale"), shapes, strict=True):
            self.register_buffer(name, torch.zeros(like.shape, dtype=like.dtype, device=device))

    @classmethod
    def from_float(cls, weights: Tensor, config: ConfigLike | None = None) -> Self:
        """Quantize float weights [G, N, K], one expert at a time."""
        check = Checks("GroupedLinear.from_float")
        check.tensor("weights", weights, FLOATS, ("G", "N", "K"))
        groups, n, k = weights.shape
        layer = cls(groups, k, n, config, device=weights.device)
        for index, weight in enumerate(weights.detach()):
            check_weight(check.operator, weight)
            layer.weight_packed[index], layer.weight_scale[index] = quantize_weight(weight, layer.scheme)
        return layer

    def forward(self, input: Tensor, m_sizes: Tensor) -> Tensor:
        """`input` is [M, K], with each expert's rows together; `m_sizes` [G] counts them."""
        Checks("GroupedLinear").tensor("input", input, ACTIVATIONS, ("M", self.in_features))
        blocked = self.scheme == "fp8_block"
        q, scale = (
            quantize_int8(input)[:2] if self.scheme == "w8a8" else quantize_fp8(input, block=BLOCK if blocked else None)
        )
        weight_scale = self.weight_scale.mT if blocked else self.weight_scale
        return grouped_scaled_mm(q, self.weight_packed.mT, scale, weight_scale, m_sizes, out_dtype=input.dtype)

    def dequantize(self) -> Tensor:
        """The weights, as float32 [G, N, K]."""
        return dequantize_weight(self.weight_packed, self.weight_scale)

    def shard(self, dim: int, rank: int, world_size: int) -> Self:
        return shard_8bit(self, dim, rank, world_size)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}, {self.scheme}"
