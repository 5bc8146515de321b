"""Copies one token's keys and values to its slot in each program."""

import triton
import triton.language as tl

from infiniops.backend import Call
from infiniops.ops.write_kv_cache import WriteKVCache


def write_kv_cache(call: Call, operands: WriteKVCache) -> None:
    tensors = (operands.key, operands.value, operands.key_cache, operands.value_cache)
    tokens, kv_heads, head_dim = operands.key.shape
    _write_kv_cache[(tokens,)](
        *(*tensors, operands.slots, *(tensor.stride() for tensor in tensors), operands.slots.stride(0)),
        *(operands.key_cache.shape[1], operands.capacity, kv_heads, head_dim),
        BLOCK=512,
    )


@triton.jit(
    do_not_specialize=["slot_stride", "page_size", "capacity", "kv_heads"], do_not_specialize_on_alignment=["slots"]
)
def _write_kv_cache(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    key_stride: tl.tuple,
    value_stride: tl.tuple,
    key_cache_stride: tl.tuple,
    value_cache_stride: tl.tuple,
    slot_stride: tl.tensor,
    page_size: tl.tensor,
    capacity: tl.tensor,
    kv_heads: tl.tensor,
    head_dim: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    if (slot >= 0) & (slot < capacity):
        for start in range(0, kv_heads * head_dim, BLOCK):
            index = start + tl.arange(0, BLOCK).to(tl.int64)
            place = (token, slot // page_size, slot % page_size, index // head_dim, index % head_dim)
            _copy(key, key_stride, key_cache, key_cache_stride, place, index < kv_heads * head_dim)
            _copy(value, value_stride, value_cache, value_cache_stride, place, index < kv_heads * head_dim)


@triton.jit
def _copy(
    new: tl.tensor, new_stride: tl.tuple, cache: tl.tensor, stride: tl.tuple, place: tl.tuple, live: tl.tensor
) -> None:
    token, page, offset, head, d = place
    values = tl.load(new + token * new_stride[0] + head * new_stride[1] + d * new_stride[2], mask=live)
    tl.store(cache + page * stride[0] + offset * stride[1] + head * stride[2] + d * stride[3], values, mask=live)
