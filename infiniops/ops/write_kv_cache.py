"""Storing new tokens' keys and values in a paged cache."""

import torch
from torch import Tensor

from ..runtime.operator import operator
from ..utils.checks import Checks
from .kv_cache.checks import CacheScale
from .kv_cache.compiled_write import run_write
from .kv_cache.write import WriteKVCache as WriteKVCache
from .kv_cache.write import check_write


@operator
def write_kv_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> None:
    """Store each token's key and value at its slot, in place, divided by their scales.

    Args:
        key: [tokens, Hkv, D].
        value: [tokens, Hkv, Dv]. It is None for a latent cache, whose values are its keys' first columns.
        key_cache: [pages, page_size, Hkv, D] in the key's dtype, fp8 or int8, with any strides.
        value_cache: likewise, with the values' width. It is None if `value` is.
        slots: [tokens], each `page * page_size + offset`, none twice. A negative slot is skipped.
        k_scale: a float, one element or [Hkv]; or [pages, page_size, Hkv], which the call computes and writes.
        v_scale: likewise.
    """
    check = Checks("write_kv_cache")
    if value is None or value_cache is None:
        if value is not None or value_cache is not None or v_scale is not None:
            raise TypeError("write_kv_cache: for a latent cache, value, value_cache and v_scale must all be None")
        value, value_cache, v_scale = key, key_cache, k_scale  # One launch stores the same bytes twice.
    operands = check_write(check, key, value, key_cache, value_cache, slots, k_scale, v_scale)
    with torch.no_grad():
        for write in operands.by_width():
            run_write(write)
