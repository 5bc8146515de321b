"""How numbers become codes, in plain PyTorch: the definition that the kernels follow."""

import torch
from torch import Tensor

from ..utils.checks import FP8

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
"""The scale of a row of zeros."""

LARGEST_CODE = {torch.int8: 127.0, FP8: 448.0}


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round half to even, and stop at the ends of an 8-bit dtype. int8 has no NaN, which becomes 0."""
    if dtype == torch.int8:
        x = x.round().nan_to_num().clamp(-128, 127)
    elif dtype == FP8:
        x = x.clamp(-LARGEST_CODE[FP8], LARGEST_CODE[FP8])
    return x.to(dtype)


def divide_and_store(x: Tensor, dtype: torch.dtype, scale: Tensor | None, factor: float) -> list[Tensor]:
    """What a cache of `dtype` holds for `x` [tokens, Hkv, D]; then, if `scale` is one to compute, its [tokens, Hkv].

    Every divisor is a tensor: a GPU divides by a number through its reciprocal, which rounds twice.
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
