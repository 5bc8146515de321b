"""A mixture-of-experts layer's stacked 8-bit weights."""

from typing import Self

import torch
from torch import Tensor

from ..config import ConfigLike
from ..device import DeviceLike
from ..formats.block_scales import BLOCK
from ..formats.schemes import FORMATS
from ..ops.grouped_scaled_mm import grouped_scaled_mm
from ..ops.quantize import quantize_fp8, quantize_int8
from ..utils.checks import ACTIVATIONS, Checks
from ..utils.weight_checks import check_float_weight
from .weight_module import WeightModule


class GroupedLinear(WeightModule):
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
        expert = FORMATS[self.scheme].quantize(torch.empty(out_features, in_features, device="meta"))
        self._hold(expert.map_tensors(lambda like: torch.zeros(groups, *like.shape, dtype=like.dtype, device=device)))

    @classmethod
    def from_float(cls, weights: Tensor, config: ConfigLike | None = None) -> Self:
        """Quantize float weights [G, N, K], one expert at a time."""
        check_float_weight("GroupedLinear.from_float", weights, ("G", "N", "K"), name="weights")
        groups, n, k = weights.shape
        layer = cls(groups, k, n, config, device="meta")
        layer._hold(FORMATS[layer.scheme].quantize_checked(weights))
        return layer

    def forward(self, input: Tensor, m_sizes: Tensor) -> Tensor:
        """Run a grouped GEMM. `input` is [M, K], with each expert's rows together; `m_sizes` [G] counts them."""
        Checks("GroupedLinear").tensor("input", input, ACTIVATIONS, ("M", self.in_features))
        blocked = self.scheme == "fp8_block"
        q, scale = (
            quantize_int8(input)[:2] if self.scheme == "w8a8" else quantize_fp8(input, block=BLOCK if blocked else None)
        )
        weight_scale = self.weight_scale.mT if blocked else self.weight_scale
        return grouped_scaled_mm(q, self.weight_packed.mT, scale, weight_scale, m_sizes, out_dtype=input.dtype)

    def extra_repr(self) -> str:
        return f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}, {self.scheme}"

    def _weight_shape(self) -> tuple[int, ...]:
        return self.groups, self.out_features, self.in_features
