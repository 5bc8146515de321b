"""The launcher of flash_attention.cu, with the schedule before it and the combine of its splits after it."""

from math import gcd

import torch
from torch import Tensor

from infiniops.backend import Attention, Call, Plan
from infiniops.ops.kv_cache.attention import CacheAttention
from infiniops.utils.arithmetic import ceil_div

from ...gemm.hopper.wgmma import wgmma
from ...jit.arguments import copy_bytes, dtype_of, view
from ...jit.compiler import Setting
from ...jit.kernel import Kernel, cached_kernel
from ...jit.tensor_map import Geometry, TensorMap
from ..ragged import ragged_batch
from .tiling import Tiling, choose_tiling

_NO_SCALES, _HEAD_SCALES, _SLOT_SCALES = range(3)
_LARGEST_HEAD_GROUP = 8
_PARTIALS_PER_SM = 2
_PARTIAL_NUMBERS_PER_KV_TILE = 11_000
"""Writing and combining this many numbers of a partial takes about as long as one KV tile does."""
_THREADS = 512
"""The block size of the schedule and of the combine."""


def flash_attention(
    plan: Plan, call: Call[Attention], operands: CacheAttention, out: Tensor, lse: Tensor | None = None
) -> None:
    (heads, kv_heads, head_dim), device, batch = call.problem, call.device, ragged_batch(operands)
    keys, value_dim, gqa_ratio = operands.key_cache, operands.value_dim, heads // kv_heads
    copies_async = _cache_aligned(operands) and keys.itemsize == 2
    tiling = choose_tiling(head_dim, value_dim, operands.latent, copies_async, _has_slot_scales(operands))

    most_partials = _PARTIALS_PER_SM * device.sm_count // kv_heads
    most_works = batch.tokens * gqa_ratio // tiling.rows + len(operands.seq_lens) + most_partials
    partial_rows = min(tiling.rows, batch.most_tokens * gqa_ratio)
    partials = most_partials * kv_heads * partial_rows
    # These are the tables of schedule.cuh. A split tile has at least two partials.
    *schedule, partial_out, partial_lse = (
        plan.workspace(out.new_empty(max(words, 1), dtype=torch.int32))
        for words in (8, 8 * most_works, 8 * (most_partials // 2), partials * 4 * ceil_div(value_dim, 4), partials)
    )
    results = out, lse, *view(operands.sinks), kv_heads, partial_out, partial_lse, partial_rows

    of_schedule: dict[str, Setting] = {"GQA_RATIO": gqa_ratio, "Start": batch.start_dtype}
    of_tiles: dict[str, Setting] = {"ROWS": tiling.rows, "KEYS": tiling.keys}
    of_results: dict[str, Setting] = {
        "Out": out.dtype,
        "Sink": dtype_of(operands.sinks),
        "VALUE_DIM": value_dim,
        "OUT_ALIGNED": copy_bytes(out) == 16,
    }
    cached_kernel(
        *("attention/hopper/schedule_attention", device, _THREADS),
        **of_schedule | of_tiles | {"Length": operands.seq_lens.dtype},
    ).plan(
        plan,
        1,
        *(*schedule, *batch.query_starts, *view(operands.seq_lens)),
        *(kv_heads, batch.capacity, batch.window, device.sm_count, most_partials),
        floats=(value_dim / _PARTIAL_NUMBERS_PER_KV_TILE,),
    )
    box_rows = _box_rows(operands, tiling) if copies_async else 0
    head_group = max(size for size in range(1, 1 + _LARGEST_HEAD_GROUP) if kv_heads % size == 0)
    _kernel(call, operands, tiling, out, box_rows, of_schedule | of_tiles | of_results | batch.types).plan(
        plan,
        device.sm_count,
        *(*schedule, *results, *batch.views, len(keys), batch.window, head_group),
        floats=batch.floats,
        maps=(_pages_map(keys, box_rows), _pages_map(operands.value_cache, box_rows)),
    )
    combine = cached_kernel(
        "attention/hopper/combine_splits", device, _THREADS, THREADS=_THREADS, **of_schedule, **of_results
    )
    combine.plan(plan, 2 * device.sm_count, *schedule, *batch.query_starts, *results)


def _kernel(
    call: Call[Attention],
    operands: CacheAttention,
    tiling: Tiling,
    out: Tensor,
    box_rows: int,
    settings: dict[str, Setting],
) -> Kernel:
    keys, aligned = operands.key_cache, _cache_aligned(operands)
    key_scales, value_scales = _scale_form(operands.k_scale), _scale_form(operands.v_scale)
    plain_logits = key_scales == _NO_SCALES and operands.softcap is None and operands.alibi_slopes is None
    return cached_kernel(
        *("attention/hopper/flash_attention", call.device, 128 * (1 + tiling.consumers)),
        tiling.shared_bytes(_has_slot_scales(operands)),
        **settings,
        KEY_SCALES=key_scales,
        VALUE_SCALES=value_scales,
        ALIBI=operands.alibi_slopes is not None,
        SOFTCAP=operands.softcap is not None,
        DEFERS_SCALE=plain_logits and value_scales != _SLOT_SCALES and 2**-60 < operands.scale < 2**60,
        HEAD_DIM=call.problem.head_dim,
        PAGE_SIZE=0 if operands.block_table is None else max(keys.shape[1], 1),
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


def _scale_form(scale: Tensor | None) -> int:
    return _NO_SCALES if scale is None else _SLOT_SCALES if scale.ndim == 3 else _HEAD_SCALES


def _has_slot_scales(operands: CacheAttention) -> bool:
    return _SLOT_SCALES in map(_scale_form, (operands.k_scale, operands.v_scale))


def _cache_aligned(operands: CacheAttention) -> bool:
    return copy_bytes(operands.key_cache) == copy_bytes(operands.value_cache) == 16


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
