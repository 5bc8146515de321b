"""Describing a weight of each scheme to the GEMM."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from infiniops.backend import PLAIN
from infiniops.formats.block_scales import BLOCK
from infiniops.formats.eight_bit import EightBitWeight
from infiniops.formats.integer import IntegerWeight

from .formats import E4M3, MXFP4, NVFP4, BFloat16, BlockE4M3, Float16, Format, Int8, Unsigned4, Unsigned8


class Weight(NamedTuple):
    """An [N, K] weight. In a stack of experts, every tensor has a leading E."""

    format: type[Format]
    k: int
    codes: Tensor
    chunk: int = 128
    """How many inputs are summed before they are scaled. It divides a group, and keeps integer sums within 32 bits."""
    group_width: int = 2**62
    scales: Tensor | None = None
    zeros: Tensor | None = None
    output_scales: Tensor | None = None
    order: Tensor | None = None
    in_panels: bool = False


def eight_bit_weight(codes: Tensor, scales: Tensor) -> Weight:
    """Describe int8 or fp8 `codes` with a scale for each output or for each block."""
    k, codes = codes.shape[-1], codes if codes.stride(-1) == 1 else codes.contiguous()
    if scales.ndim == codes.ndim:
        return Weight(BlockE4M3, k, codes, BLOCK, BLOCK, scales)
    if codes.dtype == torch.int8:
        return Weight(Int8, k, codes, 256, output_scales=scales)
    return Weight(E4M3, k, codes, output_scales=scales)


def describe_weight(weight: Any) -> Weight:
    """Describe a `QuantizedWeight` of any built-in scheme, or a contiguous tensor of 16-bit floats."""
    if isinstance(weight, Tensor):
        return Weight({torch.bfloat16: BFloat16, torch.float16: Float16}[weight.dtype], weight.shape[-1], weight)
    if isinstance(weight, EightBitWeight):
        return eight_bit_weight(weight.packed, weight.scale)
    k, in_panels = weight.stored.shape[-1], weight.layout != PLAIN
    if isinstance(weight, IntegerWeight):
        integers, width = Unsigned4 if weight.bits == 4 else Unsigned8, weight.group_width
        tensors = weight.scales, weight.zeros, None, weight.order
        return Weight(integers, k, weight.codes, math.gcd(width, 128), width, *tensors, in_panels)
    by_output = weight.scales if weight.scheme == "fp8a16" else weight.tensors.get("global_scales")
    by_output = by_output.flatten(-2) if in_panels and by_output is not None else by_output
    if weight.scheme == "fp8a16":
        return Weight(E4M3, k, weight.codes, output_scales=by_output, in_panels=in_panels)
    format, width = {"mxfp4": MXFP4, "nvfp4": NVFP4}[weight.scheme], weight.block[1]
    return Weight(format, k, weight.codes, width, width, weight.scales, None, by_output, None, in_panels)
