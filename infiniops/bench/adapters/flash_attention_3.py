"""vLLM's build of FlashAttention-3. An fp8 cache needs an fp8 query, which is quantized here, untimed."""

from functools import partial

import torch
from vllm.vllm_flash_attn import fa_version_unsupported_reason, flash_attn_varlen_func, get_scheduler_metadata

from ...formats.casts import LARGEST_CODE
from ..problems.attention import Decode, Prefill
from ..problems.problem import Entry

_MOST_SPLITS = {"up to 32 splits": 32, "heuristic splits": 0, "no splits": 1}
"""Limits on split-KV. The first is vLLM's under CUDA graphs, and the second is its limit outside them."""


def enter(problem: Decode | Prefill) -> list[Entry]:
    if reason := fa_version_unsupported_reason(3):
        raise NotImplementedError(reason)
    return [_entry(problem, splits)._replace(note=name) for name, splits in _MOST_SPLITS.items()]


def _entry(problem: Decode | Prefill, splits: int) -> Entry:
    query, dtype, descales = problem.query.flatten(0, -3), problem.key_cache.dtype, {}
    m, heads, (_, page_size, kv_heads, head_dim) = len(problem.seq_lens), query.shape[1], problem.key_cache.shape
    if isinstance(problem, Prefill):
        starts, window = problem.query_starts, None
    else:
        starts, window = problem.seq_lens.new_tensor(range(0, len(query) + 1, len(query) // m)), problem.window
    if dtype != query.dtype:
        q_scale = float(query.abs().max()) / LARGEST_CODE[dtype]
        query = (query.float() / q_scale).to(dtype)
        scales = {"q_descale": q_scale, "k_descale": problem.k_scale, "v_descale": problem.v_scale}
        descales = {name: torch.full((m, kv_heads), float(each), device=query.device) for name, each in scales.items()}
    batch = {
        "max_seqlen_q": int(starts.diff().max()),
        "max_seqlen_k": int(problem.seq_lens.max()),
        "cu_seqlens_q": starts,
        "causal": True,
        "window_size": (-1, -1) if window is None else (window - 1, 0),
        "num_splits": splits,
    }
    # vLLM computes the schedule once a step for all layers, so it is not timed.
    sizes = {"num_heads_q": heads, "num_heads_kv": kv_heads, "headdim": head_dim, "page_size": page_size}
    schedule = get_scheduler_metadata(m, cache_seqlens=problem.seq_lens, qkv_dtype=dtype, **sizes, **batch)
    attend = partial(
        flash_attn_varlen_func,
        seqused_k=problem.seq_lens,
        block_table=problem.block_table,
        scheduler_metadata=schedule,
        fa_version=3,
        **descales,
        **batch,
    )
    caches = problem.key_cache, problem.value_cache
    if isinstance(problem, Prefill):  # Its query is large, so it is kept cold too.
        return Entry(attend, (query, *caches))
    return Entry(partial(attend, query), caches, lambda result: result.view_as(problem.query))
