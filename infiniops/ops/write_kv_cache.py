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
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> None:
    """Store each token's key and value at its slot, in place, divided by their scales.

    Args:
        key: [tokens, Hkv, D].
        value: likewise.
        key_cache: [pages, page_size, Hkv, D] in the key's dtype, fp8 or int8, with any strides.
        value_cache: likewise.
        slots: [tokens], each `page * page_size + offset`, none twice. A negative slot is skipped.
        k_scale: a float, one element or [Hkv]; or [pages, page_size, Hkv], which the call computes and writes.
        v_scale: likewise.
    """
    operands = check_write(Checks("write_kv_cache"), key, value, key_cache, value_cache, slots, k_scale, v_scale)
    with torch.no_grad():
        run_write(operands)
