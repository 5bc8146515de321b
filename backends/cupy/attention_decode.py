"""Launches attention_decode.cu and, for split sequences, merge_parts.cu."""

import math
from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.device import Device
from infiniops.ops.attention_decode import AttentionDecode
from infiniops.planning import MOST_PARTS, ceil_div, plan_splits

from .kernel import Kernel, copy_bytes, tile_bytes, view

_STAGES = 2


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor) -> None:
    query, keys, values, table = operands.query, operands.key_cache, operands.value_cache, operands.block_table
    batch, heads, head_dim = query.shape
    pages, page_size, kv_heads, _ = keys.shape
    ratio = heads // kv_heads
    blocks = batch * kv_heads * ceil_div(ratio, 16)
    splits = plan_splits(query, blocks, resident_blocks=call.device.sm_count)
    scratch = (splits.means.data_ptr(), splits.log_weights.data_ptr())
    indices = (operands.seq_lens.dtype, torch.int32 if table is None else table.dtype)
    copies = (copy_bytes(query), min(copy_bytes(keys), copy_bytes(values)))
    _attend(call.device, call.dtype, head_dim, *indices, *copies).launch(
        blocks * splits.parts,
        *(*view(query), *view(keys), *view(values), *view(operands.seq_lens), *view(table, rank=2)),
        *(out.data_ptr(), *scratch, splits.parts, kv_heads, ratio, pages, page_size, operands.capacity),
        floats=(operands.scale * math.log2(math.e),),
    )
    if splits.parts > 1:
        _merge(call.device, call.dtype, head_dim).launch(batch * heads, *scratch, out.data_ptr(), splits.parts)


@cache
def _attend(
    device: Device,
    dtype: torch.dtype,
    head_dim: int,
    length: torch.dtype,
    page: torch.dtype,
    query_copy: int,
    cache_copy: int,
) -> Kernel:
    tile = tile_bytes(16, 32 * ceil_div(head_dim, 32) * dtype.itemsize)
    ring = 2 * _STAGES * tile
    warps = next(count for count in (8, 4, 2, 1) if tile + count * ring <= device.shared_memory)
    return Kernel(
        "attention_decode",
        device,
        32 * warps,
        tile + warps * ring,
        T=dtype,
        Length=length,
        Page=page,
        HEAD_DIM=head_dim,
        WARPS=warps,
        STAGES=_STAGES,
        QUERY_COPY_BYTES=query_copy,
        CACHE_COPY_BYTES=cache_copy,
    )


@cache
def _merge(device: Device, dtype: torch.dtype, head_dim: int) -> Kernel:
    return Kernel("merge_parts", device, head_dim, T=dtype, THREADS=head_dim, MOST_PARTS=MOST_PARTS)
