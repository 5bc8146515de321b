"""The launcher of write_kv_cache.cu, and the arguments of cache_write.cuh, which rotary.cuh also uses."""

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.formats.casts import LARGEST_CODE
from infiniops.ops.write_kv_cache import WriteKVCache
from infiniops.utils.arithmetic import ceil_div

from ..jit.arguments import dtype_of, vector_size, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel

WARPS = 4


def write_kv_cache(plan: Plan, call: Call, operands: WriteKVCache) -> None:
    (tokens, kv_heads, _), settings = operands.key.shape, write_settings(operands)
    kernel = cached_kernel("elementwise/write_kv_cache", call.device, 32 * WARPS, WARPS=WARPS, **settings)
    kernel.plan(plan, ceil_div(2 * tokens * kv_heads, WARPS), *write_fields(operands))


def write_settings(write: WriteKVCache, *others: Tensor | None) -> dict[str, Setting]:
    """`others` are any other tensors that the kernel loads or stores as a `Head`."""
    head_dim, tensors = write.key.shape[2], (write.key, write.value, write.key_cache, write.value_cache, *others)
    return {
        "T": write.key.dtype,
        "Cached": write.key_cache.dtype,
        "KeyScale": dtype_of(write.k_scale),
        "ValueScale": dtype_of(write.v_scale),
        "Slot": write.slots.dtype,
        "HEAD_DIM": head_dim,
        "HEAD_VEC_SIZE": 4 if head_dim % 8 == 0 and vector_size(*tensors) > 1 else 1,
    }


def write_fields(write: WriteKVCache) -> tuple[Field, ...]:
    """Return the fields of a `CacheWrite`."""

    def views(tokens: Tensor, cache: Tensor, scale: Tensor | None) -> tuple[Field, ...]:
        return *view(tokens), *view(cache), *view(scale, rank=3), scale is not None and scale.ndim == 3

    def quant_params(factor: float, scale: Tensor | None) -> tuple[float, ...]:
        limits = torch.finfo(dtype_of(scale))
        return float(factor), float(LARGEST_CODE.get(write.key_cache.dtype, 1)), limits.tiny, limits.max

    return (
        *views(write.key, write.key_cache, write.k_scale),
        *views(write.value, write.value_cache, write.v_scale),
        *(*view(write.slots), *write.key.shape[:2], write.key_cache.shape[1], write.capacity),
        *(*quant_params(write.k_factor, write.k_scale), *quant_params(write.v_factor, write.v_scale)),
    )
