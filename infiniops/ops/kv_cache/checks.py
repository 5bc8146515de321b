"""The argument checks shared by the operators that read and write a KV cache."""

import torch
from torch import Tensor

from ...backend import CACHE_SCALES, EIGHT_BIT_CACHE, NO_OPTIONS
from ...utils.checks import ACTIVATIONS, FP8, SCALES, Checks, fits

CacheScale = Tensor | float | None


def check_caches(
    check: Checks,
    key_cache: Tensor,
    value_cache: Tensor,
    dtype: torch.dtype,
    kv_heads: int | str,
    head_dim: int,
    value_dim: int | str,
) -> None:
    dtypes = (FP8, torch.int8) if dtype == FP8 else (dtype, FP8, torch.int8)
    check.tensor("key_cache", key_cache, dtypes, ("pages", "page_size", kv_heads, head_dim))
    check.tensor("value_cache", value_cache, (key_cache.dtype,), (*key_cache.shape[:3], value_dim))


def split_scale(check: Checks, name: str, scale: CacheScale, cache: Tensor) -> tuple[Tensor | None, float]:
    """Return a scale as a tensor, [Hkv] or [pages, page_size, Hkv], and a factor. The unused one is None or 1."""
    if scale is None:
        return None, 1.0
    if not isinstance(scale, Tensor):
        return None, check.number(name, scale, "a float or a torch.Tensor")
    slots, kv_heads = tuple(cache.shape[:3]), cache.shape[2]
    dtype = scale.dtype if scale.dtype in ACTIVATIONS else torch.float32
    if fits(scale, slots):
        check.tensor(name, scale, SCALES)
        return scale, 1.0
    return check.vector(name, scale, SCALES, dtype, kv_heads, (kv_heads,), slots), 1.0


def cache_options(cache: Tensor, scaled: bool) -> frozenset[str]:
    return (EIGHT_BIT_CACHE if cache.itemsize == 1 else NO_OPTIONS) | (CACHE_SCALES if scaled else NO_OPTIONS)
