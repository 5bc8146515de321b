"""vLLM's build of FlashMLA. An fp8 cache needs an fp8 query, which is quantized here, untimed."""

from functools import partial

import torch
from vllm.v1.attention.ops import flashmla

from ...formats.casts import LARGEST_CODE
from ..problems.attention import LATENT_DIM, LatentDecode
from ..problems.problem import Entry


def enter(problem: LatentDecode) -> Entry:
    """vLLM computes the schedule once a step for all layers, so it is not timed."""
    supported, reason = flashmla.is_flashmla_dense_supported()
    if not supported:
        raise NotImplementedError(reason)
    query, dtype = problem.query, problem.cache.dtype
    batch = {"block_table": problem.block_table, "cache_seqlens": problem.seq_lens, "head_dim_v": LATENT_DIM}
    if dtype == query.dtype:
        schedule, _ = flashmla.get_mla_metadata()
        attend = partial(flashmla.flash_mla_with_kvcache, query, tile_scheduler_metadata=schedule, **batch)
        attend(problem.cache)  # The first call fills the schedule in.
    else:
        q_scale = query.abs().max().float().view(1) / LARGEST_CODE[dtype]
        schedule, splits = flashmla.get_mla_metadata_dense_fp8(problem.seq_lens, query.shape[2], 1)
        attend = partial(
            flashmla.flash_mla_with_kvcache_fp8,
            (query.float() / q_scale).to(dtype),
            tile_scheduler_metadata=schedule,
            num_splits=splits,
            descale_q=q_scale,
            descale_k=torch.full_like(q_scale, float(problem.scale)),
            **batch,
        )
    return Entry(lambda cache: attend(cache)[0], (problem.cache,))
