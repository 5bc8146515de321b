"""The int8 and fp8 linear layers."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..formats.block_scales import count_blocks
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from ..ops.quantize import quantize_int8
from ..ops.scaled_mm import scaled_mm
from ..utils.checks import FP8, INTEGERS, SCALES, Checks, fits
from ..utils.slices import own
from .quantized_linear import QuantizedLinear
from .stored_settings import Settings


class _Linear8Bit(QuantizedLinear):
    weight_packed: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_zero_point: Tensor | None

    @property
    def scheme(self) -> str:  # type: ignore[override]
        return "fp8_block" if self.weight_scale.ndim == 2 and "fp8_block" in self.schemes else self.schemes[0]

    @property
    def is_plain_linear(self) -> bool:
        scale = self.weight_scale  # A user may have set it to any form that the operator takes.
        return self.input_scale is None and scale.shape == (self.out_features,) and scale.dtype == torch.float32

    @classmethod
    def from_codes(
        cls, codes: Tensor, scale: Tensor, bias: Tensor | None = None, *, input_scale: Tensor | None = None, **more: Any
    ) -> Self:
        """A layer with its own copies of `codes` [N, K], `scale` (as its operator takes it) and `bias` [N].

        Args:
            input_scale: one element, used in place of each token's own scale.
            more: the constructor's `symmetric_input` or `input_limit`.
        """
        check = Checks(f"{cls.__name__}.from_codes")
        check.tensor("codes", codes, (torch.int8 if "w8a8" in cls.schemes else FP8,), ("N", "K"))
        n, k = codes.shape
        blocks = [(count_blocks(n), count_blocks(k))] * (codes.dtype == FP8)
        check.tensor("scale", scale, SCALES)
        scale = scale.float() if fits(scale, *blocks) else check.scale("scale", scale, n, (n,), (n, 1), *blocks)
        layer = cls(k, n, bias=False, device="meta", **more)  # type: ignore[arg-type, call-arg]
        layer.weight_packed, layer.weight_scale = own(codes), own(scale)
        if input_scale is not None:
            layer.input_scale = own(check.scale("input_scale", input_scale, 1))
        layer._copy_bias(check, bias)
        return layer

    def _set_up_scheme(self, scheme: str) -> None:
        self.register_buffer("input_scale", None)
        self.register_buffer("input_zero_point", None)

    def _prepare_state(self, state_dict: dict[str, Any], prefix: str) -> str | None:
        """A static scale is refused by a layer that has none, as a captured graph would not see a new buffer."""
        for name, option in (("input_scale", ""), ("input_zero_point", " and symmetric_input=False")):
            if prefix + name in state_dict and self._buffers[name] is None:
                return f"{prefix}{name} needs a layer built with static_input=True{option}"
        return super()._prepare_state(state_dict, prefix)


class LinearW8A8(_Linear8Bit):
    """int8 weights with a scale for each output; activations are quantized to int8 for each token.

    Its state is `weight_packed` (int8 [N, K]), `weight_scale` (float32 [N]) and `bias`; with `static_input`, also
    `input_scale` (float32 [1]). With `symmetric_input=False` activations have a zero point: each token's own, or with
    `static_input` the state's `input_zero_point` (int32 [1]). A state with another `symmetric_input` is refused.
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
        *,
        static_input: bool = False,
        symmetric_input: bool = True,
    ) -> None:
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), QuantizationConfig("w8a8"))
        self.symmetric_input = symmetric_input
        if static_input:
            self.input_scale = self.weight_scale.new_ones(1)
            self.input_zero_point = None if symmetric_input else self.weight_scale.new_zeros(1, dtype=torch.int32)

    @classmethod
    def from_codes(cls, codes: Tensor, scale: Tensor, bias: Tensor | None = None, **more: Any) -> Self:
        """As `LinearFP8.from_codes`. `input_scale` with `symmetric_input=False` needs an integer `input_zero_point`."""
        input_zero_point = more.pop("input_zero_point", None)
        layer, check = super().from_codes(codes, scale, bias, **more), Checks("LinearW8A8.from_codes")
        if (input_zero_point is not None) != (layer.input_scale is not None and not layer.symmetric_input):
            raise ValueError(f"{check.operator}: input_zero_point goes with input_scale and symmetric_input=False")
        if input_zero_point is not None:
            check.on_device("codes", codes.device)
            layer.input_zero_point = own(check.vector("input_zero_point", input_zero_point, INTEGERS, torch.int32, 1))
        return layer

    @property
    def is_plain_linear(self) -> bool:
        return super().is_plain_linear and self.symmetric_input

    def forward(self, input: Tensor) -> Tensor:
        weight, weight_scale, scale = self.weight_packed, self.weight_scale, self.input_scale
        if self.symmetric_input:
            return linear_w8a8i8(input, weight, weight_scale, self.bias, input_scale=scale)
        rows, zero_point = Checks("LinearW8A8").rows("input", input, self.in_features), self.input_zero_point
        if scale is None or zero_point is None:
            q, scale, zero_point = quantize_int8(rows, symmetric=False)
        else:
            steps = (rows / scale).round_().add_(zero_point).clamp_(-128, 127)
            # int8 has no NaN, so the row's scale carries it: zero times the sum is NaN just where a step is.
            q, scale = steps.to(torch.int8), scale.add(steps.sum(1, keepdim=True), alpha=0)
        out = scaled_mm(q, weight.T, scale, weight_scale, self.bias, zero_point_a=zero_point, out_dtype=input.dtype)
        return out.view(*input.shape[:-1], self.out_features)

    def _settings(self) -> Settings:
        return {"symmetric_input": bool(self.symmetric_input)}


class LinearFP8(_Linear8Bit):
    """fp8 weights and activations, with scales for each output and token or, with `block_scales`, for each block.

    Its state is `weight_packed` (fp8 [N, K]), `weight_scale` (float32 [N], or [ceil(N/128), ceil(K/128)]) and `bias`;
    with `static_input`, also `input_scale` (float32 [1]). Activations saturate at any `input_limit`, so that no outlier
    sets a token's scale. A state with another `input_limit` is refused.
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
        static_input: bool = False,
        input_limit: float | None = None,
    ) -> None:
        config, check = QuantizationConfig("fp8_block" if block_scales else "fp8"), Checks("LinearFP8")
        if input_limit is not None and not check.number("input_limit", input_limit) > 0:
            raise ValueError(check.wrong("input_limit", "positive", input_limit))
        super().__init__(nn.Linear(in_features, out_features, bias, device, dtype), config)
        self.input_scale, self.input_limit = self.weight_scale.new_ones(1) if static_input else None, input_limit

    @property
    def is_plain_linear(self) -> bool:
        return super().is_plain_linear and self.input_limit is None

    def forward(self, input: Tensor) -> Tensor:
        if self.input_limit is not None:
            limit = min(self.input_limit, torch.finfo(input.dtype).max)
            input = input.clamp(-limit, limit)
        return linear_fp8(input, self.weight_packed, self.weight_scale, self.bias, input_scale=self.input_scale)

    def _settings(self) -> Settings:
        return {"input_limit": math.inf if self.input_limit is None else float(self.input_limit)}
