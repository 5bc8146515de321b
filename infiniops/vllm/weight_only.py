"""The kernel classes for fp8 and FP4 weights with 16-bit activations. They get a layer's parameters as Marlin does."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..backend import Gemm, scheme_options
from ..formats.fp4 import MXFP4Weight, NVFP4Weight
from ..formats.w8 import FP8A16Weight
from ..ops.linear import linear
from ..utils.checks import FP8
from .eligibility import TYPICAL_GEMM, Kernel, backends_decline, fp4_declines, model_dtype
from .held_weight import HeldWeight
from .interfaces import FP8Base, MXFP4Base, NVFP4Base, has_chosen_nvfp4_backend


class WeightOnlyKernel(Kernel):
    def __init__(self, *arguments: Any, **names: Any) -> None:
        super().__init__(*arguments, **names)
        self.held = HeldWeight()

    @classmethod
    def executed_activation_key(cls, activation_quant_key: object) -> None:
        """The activations stay in 16 bits, whatever the checkpoint asks for."""

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.held.of(layer), bias)


class InfiniOpsFP8A16LinearKernel(WeightOnlyKernel, FP8Base):  # type: ignore[misc]
    @classmethod
    def declines(cls, config: Any) -> str | None:
        if config.weight_quant_key.dtype != FP8 or max(config.weight_quant_key.scale.group_shape) > 1:
            return "weight-only fp8 is not e4m3 with scales per channel or per tensor"
        return backends_decline("linear", config.input_dtype, Gemm(*config.weight_shape), scheme_options("fp8a16"))

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weight arrives as [K, N], with a scale for each output, for each joined projection or for all."""
        codes, scales = layer.weight.data.T.contiguous(), layer.weight_scale.data.float().flatten()
        if len(scales) not in (1, len(codes)):
            scales = scales.repeat_interleave(torch.tensor(layer.logical_widths, device=scales.device))
        weight = FP8A16Weight(codes, scales.expand(len(codes)).contiguous(), tuple(codes.shape))
        self.held.store(layer, weight, "weight", "weight_scale")

    def apply_scaled_mm(self, **operands: Any) -> Tensor:
        raise TypeError("a weight-only kernel takes no quantized activations")


class _FP4Kernel(WeightOnlyKernel):
    scheme: ClassVar[str]

    @classmethod
    def declines(cls, config: Any) -> str | None:
        return fp4_declines() or backends_decline("linear", model_dtype(), TYPICAL_GEMM, scheme_options(cls.scheme))

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        """vLLM 0.26 asks an MXFP4 class nothing else."""
        return cls.can_implement(None)


class InfiniOpsMXFP4LinearKernel(_FP4Kernel, MXFP4Base):  # type: ignore[misc]
    scheme = "mxfp4"

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales = layer.weight.data, layer.weight_scale.data.view(torch.uint8)
        self.held.store(layer, MXFP4Weight(codes, scales, (len(codes), 2 * codes.shape[1])), "weight", "weight_scale")


class InfiniOpsNVFP4LinearKernel(_FP4Kernel, NVFP4Base):  # type: ignore[misc]
    scheme = "nvfp4"

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM has by now brought the global scales of joined projections to one multiplier."""
        codes, scales = layer.weight.data, layer.weight_scale.data
        global_scales = layer.weight_global_scale.data.float().reshape(1).repeat(len(codes))
        weight = NVFP4Weight(codes, scales, global_scales, (len(codes), 2 * codes.shape[1]))
        self.held.store(layer, weight, "weight", "weight_scale", "weight_global_scale")


def offering_weight_only_nvfp4(choose: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM passes over its list of NVFP4 classes for a weight-only layer, so first ask as if for any other layer."""

    @wraps(choose)
    def choose_ours_first(use_a16: bool = False, **options: Any) -> Any:
        if use_a16 and not has_chosen_nvfp4_backend() and InfiniOpsNVFP4LinearKernel.is_supported()[0]:
            with suppress(ValueError):
                if isinstance(kernel := choose(**options), Kernel):
                    return kernel
        return choose(use_a16, **options)

    return choose_ours_first
