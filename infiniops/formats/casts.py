"""Saturating casts to 8 bits in plain PyTorch, which define the rounding that the kernels follow."""

import torch
from torch import Tensor

from ..utils.checks import FP8

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
"""The scale of a row of zeros. Scales are clamped to it, so that dividing by one never gives NaN."""

LARGEST_CODE = {torch.int8: 127.0, FP8: 448.0}


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round half to even, and clamp to the range of an 8-bit dtype. A NaN becomes 0 in int8, which has none."""
    if dtype == torch.int8:
        x = x.round().nan_to_num().clamp(-128, 127)
    elif dtype == FP8:
        x = x.clamp(-LARGEST_CODE[FP8], LARGEST_CODE[FP8])
    return x.to(dtype)


def divide_and_store(x: Tensor, dtype: torch.dtype, scale: Tensor | None, factor: float) -> list[Tensor]:
    """Quantize `x` [tokens, Hkv, D] for a KV cache of `dtype`.

    The result is the codes and, if `scale` has an element for each slot, the computed scales [tokens, Hkv].
    Every divisor is a tensor, because a GPU divides by a number through its reciprocal, which rounds twice.
    """
    x = x.float()
    computed = [_scales_of_rows(x, dtype, scale.dtype)] if scale is not None and scale.ndim == 3 else []
    divisor = computed[0] if computed else x.new_full((1,), factor) if scale is None else scale
    return [saturate(x / divisor.float()[..., None], dtype), *computed]


def _scales_of_rows(x: Tensor, codes: torch.dtype, dtype: torch.dtype) -> Tensor:
    if codes not in LARGEST_CODE:
        return x.new_ones(x.shape[:-1]).to(dtype)
    scales, limits = x.abs().amax(dim=-1) / x.new_full((1,), LARGEST_CODE[codes]), torch.finfo(dtype)
    return scales.clamp(max(limits.tiny, SMALLEST_SCALE), min(limits.max, torch.finfo(x.dtype).max)).to(dtype)
