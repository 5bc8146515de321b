"""The launcher of flash_attention.cu, with the schedule before it and the combine of its splits after it."""

from math import gcd

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.ops.kv_cache.attention import CacheAttention
from infiniops.utils.arithmetic import ceil_div

from ...gemm.hopper.wgmma import wgmma
from ...jit.arguments import copy_bytes, dtype_of, view
from ...jit.compiler import Setting
from ...jit.kernel import Field, Kernel, cached_kernel
from ...jit.tensor_map import Geometry, TensorMap
from .tiling import Tiling, choose_tiling

_MOST_KEYS = 2**30
"""Positions are counted in 32 bits."""
_PARTIALS_PER_SM = 2
_PARTIAL_NUMBERS_PER_KV_TILE = 11_000
"""Writing and combining this many numbers of a partial takes about as long as one KV tile does."""
_THREADS = 512
"""The block size of the schedule and of the combine."""


def declines_flash_attention(call: Call[Attention]) -> str | None:
    if not call.device.has_wgmma:
        return "ragged queries and wide heads need wgmma"
    if call.dtype == torch.float32:
        return "ragged queries and wide heads need a query of 8 or 16 bits"
    return "more than 2^30 rows are not counted" if call.rows * call.problem.heads > 2**30 else None


def flash_attention(
    plan: Plan, call: Call[Attention], operands: CacheAttention, out: Tensor, lse: Tensor | None = None
) -> None:
    (heads, kv_heads, head_dim), device, keys = call.problem, call.device, operands.key_cache
    query, batch, value_dim = operands.query, len(operands.seq_lens), operands.value_dim
    tokens, gqa_ratio = query.shape[:-2].numel(), heads // kv_heads
    aligned = min(copy_bytes(keys), copy_bytes(operands.value_cache)) == 16
    copies_async = aligned and keys.itemsize == 2
    tiling = choose_tiling(head_dim, value_dim, operands.latent, copies_async)
    if isinstance(operands, AttentionPrefill):
        starts, query_view, most_tokens = operands.query_starts, view(query, rank=4), tokens
    else:
        starts, query_view, most_tokens = None, _view_by_token(query), tokens // batch

    most_partials = _PARTIALS_PER_SM * device.sm_count // kv_heads
    most_works = tokens * gqa_ratio // tiling.rows + batch + most_partials
    partial_rows = min(tiling.rows, most_tokens * gqa_ratio)
    partials = most_partials * kv_heads * partial_rows
    header, works, split_tiles, partial_out, partial_lse = (
        plan.workspace(out.new_empty(max(words, 1), dtype=torch.int32))
        for words in (8, 8 * most_works, 4 * most_partials, partials * 4 * ceil_div(value_dim, 4), partials)
    )
    schedule, query_starts = (header, works, split_tiles), (*view(starts), batch, tokens)
    results = out, lse, *view(operands.sinks), kv_heads, partial_out, partial_lse, partial_rows
    window = min(operands.window or _MOST_KEYS, _MOST_KEYS)

    of_schedule: dict[str, Setting] = {"GQA_RATIO": gqa_ratio, "Start": dtype_of(starts, torch.int32)}
    of_results: dict[str, Setting] = {
        "Out": out.dtype,
        "Sink": dtype_of(operands.sinks),
        "VALUE_DIM": value_dim,
        "OUT_ALIGNED": copy_bytes(out) == 16,
    }
    tiles = {"ROWS": tiling.rows, "KEYS": tiling.keys}
    cached_kernel(
        "attention/hopper/schedule_attention", device, _THREADS, Length=operands.seq_lens.dtype, **tiles, **of_schedule
    ).plan(
        plan,
        1,
        *(*schedule, *query_starts, *view(operands.seq_lens)),
        *(kv_heads, min(operands.capacity, _MOST_KEYS), window, device.sm_count, most_works, most_partials),
        floats=(value_dim / _PARTIAL_NUMBERS_PER_KV_TILE,),
    )
    box_rows = _box_rows(operands, tiling) if copies_async else 0
    _kernel(call, operands, tiling, out, aligned, box_rows, **tiles, **of_schedule, **of_results).plan(
        plan,
        device.sm_count,
        *(*schedule, *results, *query_view, *view(keys), *view(operands.value_cache)),
        *(*view(operands.k_scale, rank=3), *view(operands.v_scale, rank=3), *view(operands.block_table, rank=2)),
        *(*view(operands.alibi_slopes), len(keys), window, max(n for n in range(1, 9) if kv_heads % n == 0)),
        floats=(operands.scale, operands.softcap or 0, operands.v_factor),
        maps=(_pages_map(keys, box_rows), _pages_map(operands.value_cache, box_rows)),
    )
    cached_kernel(
        "attention/hopper/combine_splits", device, _THREADS, THREADS=_THREADS, **of_schedule, **of_results
    ).plan(plan, 2 * device.sm_count, *schedule, *query_starts, *results)


def _kernel(
    call: Call[Attention],
    operands: CacheAttention,
    tiling: Tiling,
    out: Tensor,
    aligned: bool,
    box_rows: int,
    **settings: Setting,
) -> Kernel:
    keys, table = operands.key_cache, operands.block_table
    key_scales, value_scales = (
        0 if each is None else 1 + (each.ndim == 3) for each in (operands.k_scale, operands.v_scale)
    )
    plain_logits = not key_scales and operands.softcap is None and operands.alibi_slopes is None
    return cached_kernel(
        "attention/hopper/flash_attention",
        *(call.device, 128 * (1 + tiling.consumers), tiling.shared_bytes(2 in (key_scales, value_scales))),
        **settings,
        Query=call.dtype,
        Cached=keys.dtype,
        Page=dtype_of(table, torch.int32),
        KeyScale=dtype_of(operands.k_scale),
        ValueScale=dtype_of(operands.v_scale),
        Slope=dtype_of(operands.alibi_slopes),
        KEY_SCALES=key_scales,
        VALUE_SCALES=value_scales,
        ALIBI=operands.alibi_slopes is not None,
        SOFTCAP=operands.softcap is not None,
        DEFERS_SCALE=plain_logits and value_scales < 2 and 2**-60 < operands.scale < 2**60,
        HEAD_DIM=call.problem.head_dim,
        PAGE_SIZE=0 if table is None else max(keys.shape[1], 1),
        QUERY_ALIGNED=copy_bytes(operands.query) == 16,
        CACHE_ALIGNED=aligned,
        BOX_ROWS=box_rows,
        WIDE=tiling.wide,
        LATENT=tiling.latent,
        OUT_COLUMNS=tiling.out_columns,
        CONSUMERS=tiling.consumers,
        STAGES=tiling.stages,
        QUERY_STAGES=tiling.query_stages,
        PRODUCER_REGISTERS=tiling.producer_registers,
        QUERY_IN_REGISTERS=tiling.query_in_registers,
        PREFETCHES=aligned and keys.itemsize == 1,
        CLUSTER=1,
        MULTICAST=1,
        WGMMA_QK=wgmma(out.dtype, tiling.keys, a_in_registers=tiling.query_in_registers),
        WGMMA_PV=wgmma(out.dtype, tiling.out_columns, a_in_registers=True, transposes_b=True),
    )


def _view_by_token(query: Tensor) -> tuple[Field, ...]:
    """View a decoding query, [B, T, H, D] or [B, H, D], with b T + t as the index of its token t."""
    tokens, token_stride = (query.shape[1], query.stride(1)) if query.ndim == 4 else (1, 0)
    return query, query.stride(0) - tokens * token_stride, token_stride, *query.stride()[-2:]


def _box_rows(operands: CacheAttention, tiling: Tiling) -> int:
    """Return how many keys of an aligned 16-bit cache one TMA instruction loads, or 0 if TMA cannot load them."""
    for cache in (operands.key_cache, operands.value_cache):
        if cache.shape[3] % 64 or not _heads_width(cache) <= cache.stride(1) <= cache.stride(0) or not cache.numel():
            return 0
    rows = tiling.keys if operands.block_table is None else gcd(tiling.keys, operands.key_cache.shape[1])
    return rows if rows >= 16 else 0


def _heads_width(cache: Tensor) -> int:
    return (cache.shape[2] - 1) * cache.stride(2) + cache.shape[3]


def _pages_map(cache: Tensor, box_rows: int) -> TensorMap:
    """Describe a cache to TMA as [pages, page_size, the columns of all heads]."""
    geometry = Geometry(cache.itemsize, (*cache.shape[:2], _heads_width(cache)), cache.stride()[:2], (1, box_rows, 64))
    return TensorMap(cache, geometry if box_rows else None)
