"""Launches write_kv_cache.cu."""

from functools import cache

import torch

from infiniops.backend import Call
from infiniops.device import Device
from infiniops.ops.write_kv_cache import WriteKVCache

from .kernel import Kernel, view

_THREADS = 512


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    tokens, kv_heads, head_dim = operands.key.shape
    _kernel(call.device, call.dtype, operands.slots.dtype).launch(
        tokens,
        *(*view(operands.key), *view(operands.key_cache)),
        *(*view(operands.value), *view(operands.value_cache)),
        *view(operands.slots),
        *(operands.key_cache.shape[1], operands.capacity, kv_heads, head_dim),
    )


@cache
def _kernel(device: Device, dtype: torch.dtype, slot: torch.dtype) -> Kernel:
    return Kernel("write_kv_cache", device, _THREADS, T=dtype, Slot=slot, THREADS=_THREADS)
