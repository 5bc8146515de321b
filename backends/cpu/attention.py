"""Decode attention that reads only live slots, and the cache write. The front end has checked every index."""

from dataclasses import replace

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.ops.write_kv_cache import WriteKVCache

from .jit import Floats, dense, serial, threaded

Indices = NDArray[np.int64]
Strides = tuple[int, int, int, int]


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor) -> None:
    operands, out = replace(operands, query=operands.query.flatten(1, -2)), out.flatten(1, -2)
    keys, values, lengths = operands.key_cache, operands.value_cache, operands.seq_lens.long().contiguous()
    _, page_size, kv_heads, _ = keys.shape
    table = operands.block_table
    table = torch.arange(len(out), device="cpu")[:, None] if table is None else table.long().contiguous()
    if out.dtype == torch.float32 and keys.stride(3) == values.stride(3) == 1 and keys.numel():
        caches = (_storage(keys), keys.stride(), _storage(values), values.stride())
        _attend(dense(operands.query), *caches, lengths, table, page_size, kv_heads, operands.scale, out)
        return
    # Numba has no 16-bit floats, and no vectors across a stride.
    for sequence, length in enumerate(lengths.tolist()):
        positions = torch.arange(length, device="cpu")
        place = (table[sequence, positions // page_size], positions % page_size)
        k, v = (cache[place].float().transpose(0, 1) for cache in (keys, values))
        query = operands.query[sequence].float().unflatten(0, (kv_heads, -1))
        with torch.autocast("cpu", enabled=False):
            out[sequence] = ((operands.scale * query @ k.mT).softmax(dim=-1) @ v).flatten(0, 1)


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    slots = operands.slots.numpy()
    kept = slots >= 0
    place = divmod(slots[kept], operands.key_cache.shape[1])
    bits = torch.int32 if call.dtype == torch.float32 else torch.int16  # NumPy has no bfloat16.
    for new, cache in ((operands.key, operands.key_cache), (operands.value, operands.value_cache)):
        cache.view(bits).numpy()[place] = new.view(bits).numpy()[kept]


def _storage(cache: Tensor) -> Tensor:
    """The memory from a view's first element to its last, so that one kernel serves any strides."""
    last = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return cache.as_strided((last + 1,), (1,))


@threaded
def _attend(
    query: Floats,
    keys: Floats,
    key_strides: Strides,
    values: Floats,
    value_strides: Strides,
    lengths: Indices,
    table: Indices,
    page_size: int,
    kv_heads: int,
    scale: float,
    out: Floats,
) -> None:
    batch, heads, _ = query.shape
    for task in prange(batch * heads):
        sequence, head = np.int64(task) // heads, np.int64(task) % heads
        kv_head = head // (heads // kv_heads)
        key_starts = _starts(table[sequence], lengths[sequence], page_size, kv_head, key_strides)
        value_starts = _starts(table[sequence], lengths[sequence], page_size, kv_head, value_strides)
        _attend_head(query[sequence, head], keys, key_starts, values, value_starts, scale, out[sequence, head])


@serial
def _starts(pages: Indices, length: int, page_size: int, kv_head: int, strides: Strides) -> Indices:
    starts = np.empty(length, np.int64)
    for i in range(length):
        starts[i] = pages[i // page_size] * strides[0] + i % page_size * strides[1] + kv_head * strides[2]
    return starts


@serial
def _attend_head(
    query: Floats, keys: Floats, key_starts: Indices, values: Floats, value_starts: Indices, scale: float, out: Floats
) -> None:
    logits, highest = np.empty(len(key_starts), np.float32), np.float32(-np.inf)
    for i, start in enumerate(key_starts):
        key, dot = keys[start:], np.float32(0)
        for d in range(len(query)):
            dot += query[d] * key[d]
        logits[i] = dot * scale
        highest = max(highest, logits[i])
    out[:], total = 0, np.float32(0)
    for i, start in enumerate(value_starts):
        value, weight = values[start:], np.exp(logits[i] - highest)
        total += weight
        for d in range(len(out)):
            out[d] += weight * value[d]
    if len(logits):
        out /= total
