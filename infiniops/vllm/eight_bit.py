"""The kernel classes for int8, fp8 and block fp8.

They keep a layer's parameters exactly as vLLM's CUTLASS kernels do, so code that reads them, such as MLA's weight
absorption, finds what it expects.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..backend import BLOCK_SCALES, NO_OPTIONS, ZERO_POINTS, Gemm
from ..formats.block_scales import BLOCK
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from ..ops.quantize import quantize_int8
from ..ops.scaled_mm import scaled_mm
from ..utils.checks import FP8
from .eligibility import TYPICAL_GEMM, Kernel, backends_decline, fp8_declines, model_with_own_kernels
from .interfaces import FP8Base, FP8BlockBase, Int8Base, has_power_of_two_scales, replace_parameter


class InfiniOpsInt8LinearKernel(Kernel, Int8Base):  # type: ignore[misc]
    @classmethod
    def declines(cls, config: Any) -> str | None:
        options = NO_OPTIONS if config.input_symmetric else ZERO_POINTS
        return backends_decline("scaled_mm", torch.int8, TYPICAL_GEMM, options)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not hasattr(layer, "azp_adj"):  # A layerwise reload deletes it, though vLLM's own step needs the name.
            layer.register_parameter("azp_adj", None)
        super().process_weights_after_loading(layer)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, weight_scale, scale, zero_point, _ = self._get_layer_params(layer)
        weight_scale = weight_scale.reshape(-1)
        if self.config.input_symmetric:
            return linear_w8a8i8(x, weight.T, weight_scale, bias, input_scale=scale)
        rows = x.reshape(-1, x.shape[-1])
        if self.config.is_static_input_scheme:
            q = (rows.float() / scale).round().add(zero_point).clamp(-128, 127).to(torch.int8)
        else:
            q, scale, zero_point = quantize_int8(rows, symmetric=False)
        out = scaled_mm(q, weight, scale, weight_scale, bias, zero_point_a=zero_point, out_dtype=x.dtype)
        return out.view(*x.shape[:-1], weight.shape[1])


class InfiniOpsFP8LinearKernel(Kernel, FP8Base):  # type: ignore[misc]
    @classmethod
    def declines(cls, config: Any) -> str | None:
        if max(config.weight_quant_key.scale.group_shape) > 1:
            return "fp8 weights have block scales, but their activations do not"
        return _declines_fp8(config, NO_OPTIONS)

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Our quantizer overlaps with the GEMM's first loads, which gains more than vLLM's fusing it into a norm.

        vLLM's quantizer serves the layers with a bound on their scales (FBGEMM's), or a result of another dtype.
        """
        weight, weight_scale, scale, scale_bound = self._get_layer_params(layer)
        if scale_bound is not None or self.config.out_dtype not in (None, x.dtype):
            result: Tensor = super().apply_weights(layer, x, bias)
            return result
        return linear_fp8(x, weight.T, weight_scale.reshape(-1), bias, input_scale=scale, fast_accum=True)

    def apply_scaled_mm(
        self, *, A: Tensor, B: Tensor, out_dtype: torch.dtype, As: Tensor, Bs: Tensor, bias: Tensor | None, **shape: Any
    ) -> Tensor:
        """vLLM's CUTLASS kernel uses fast accumulation too."""
        out = scaled_mm(A, B, As, Bs.reshape(-1), bias, out_dtype=out_dtype, fast_accum=True)
        return out.view(shape["output_shape"])


class InfiniOpsFP8BlockLinearKernel(Kernel, FP8BlockBase):  # type: ignore[misc]
    """It replaces only the GEMM. vLLM's compiler fuses the quantization into the kernel before."""

    @classmethod
    def declines(cls, config: Any) -> str | None:
        weights, activations = config.weight_quant_key.scale, config.activation_quant_key.scale
        if (*weights.group_shape, *activations.group_shape) != (BLOCK, BLOCK, 1, BLOCK) or activations.static:
            return f"fp8 blocks are not {BLOCK} x {BLOCK} with dynamic activation scales"
        if name := model_with_own_kernels():
            return f"{name} may read its block fp8 weights itself"
        return _declines_fp8(config, BLOCK_SCALES)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        for name in ("weight_scale", "weight_scale_inv"):
            if (scale := getattr(layer, name, None)) is not None and scale.dtype == torch.float8_e8m0fnu:
                replace_parameter(layer, name, scale.float())

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return scaled_mm(A, B.T, As, Bs.T, out_dtype=self.config.out_dtype)


def _declines_fp8(config: Any, options: frozenset[str]) -> str | None:
    if {config.weight_quant_key.dtype, config.activation_quant_key.dtype} != {FP8} or has_power_of_two_scales(config):
        return "the layer is not fp8 e4m3 with float scales"
    return fp8_declines() or backends_decline("scaled_mm", FP8, Gemm(*config.weight_shape), options)
