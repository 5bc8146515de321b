"""Rounding float weights [..., N, K] to 8 bits, and back."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..utils.checks import FP8
from .block_scales import BLOCK, count_blocks, spread
from .casts import LARGEST_CODE, SMALLEST_SCALE


def quantize_weight(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """The codes, and float32 scales [..., N] or, for `fp8_block`, [..., ceil(N/128), ceil(K/128)]."""
    weight, code = weight.float().contiguous(), torch.int8 if scheme == "w8a8" else FP8
    *stack, n, k = weight.shape
    if scheme == "fp8_block":
        padded = pad(weight.abs(), (0, -k % BLOCK, 0, -n % BLOCK))
        absmax = padded.view(*stack, count_blocks(n), BLOCK, count_blocks(k), BLOCK).amax(dim=(-3, -1))
    else:
        absmax = pad(weight.abs(), (0, 1)).amax(dim=-1)  # K may be 0.
    scale = (absmax / LARGEST_CODE[code]).clamp(min=SMALLEST_SCALE)
    steps = weight / _for_each_element(scale, weight)
    return (steps.round_() if code == torch.int8 else steps).to(code), scale


def dequantize_weight(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.float() * _for_each_element(scale, codes)


def has_block_scales(layer: nn.Module) -> bool:
    codes, scale = (layer._buffers.get(name) for name in ("weight_packed", "weight_scale"))
    return codes is not None and scale is not None and scale.ndim == codes.ndim


def _for_each_element(scale: Tensor, weight: Tensor) -> Tensor:
    return spread(scale, *weight.shape[-2:]) if scale.ndim == weight.ndim else scale[..., None]
