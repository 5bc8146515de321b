"""FlashInfer's other paged decoding kernel, XQA. On Hopper and an fp8 cache, it rounds queries and weights to fp8."""

from functools import partial

import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

from ..problems.attention import Decode
from ..problems.problem import Entry
from .flashinfer import WORKSPACE_BYTES, window_left


def enter(problem: Decode) -> Entry:
    table, page_size = problem.block_table, problem.key_cache.shape[1]
    m, tokens, _, head_dim = problem.query.shape
    if page_size not in (16, 32, 64, 128) or head_dim % 16:
        raise NotImplementedError("serves pages of 16, 32, 64 and 128, and D in multiples of 16")
    causal_bits = table.new_tensor([[2 ** (token + 1) - 1] for token in range(tokens)]).repeat(m, 1, 1)
    attend = partial(
        xqa_batch_decode_with_kv_cache,
        problem.query.flatten(0, 1),
        workspace_buffer=table.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8),
        block_tables=table,
        seq_lens=problem.seq_lens,
        max_seq_len=table.shape[1] * page_size,
        bmm1_scale=problem.k_scale * head_dim**-0.5,
        bmm2_scale=problem.v_scale,
        window_left=window_left(problem),
        q_len_per_req=tokens,
        mask=causal_bits.view(torch.uint16) if tokens > 1 else None,
    )
    operands = problem.key_cache, problem.value_cache
    return Entry(lambda *caches: attend(caches), operands, lambda result: result.view_as(problem.query))
