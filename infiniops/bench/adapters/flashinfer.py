"""FlashInfer's paged attention on tensor cores. Its decoding wrapper runs this same kernel, for one token only."""

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor
from torch.nn.functional import pad

from ..problems.attention import Decode
from ..problems.problem import Entry

WORKSPACE_BYTES = 256 * 2**20


def enter(problem: Decode) -> Entry:
    table, lengths = problem.block_table, problem.seq_lens
    m, tokens, heads, head_dim = problem.query.shape
    _, page_size, kv_heads, _ = problem.key_cache.shape
    if head_dim not in (64, 128, 256):
        raise NotImplementedError("serves D of 64, 128 and 256")
    held = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    # Its partial results grow with the query heads that share a KV head: 2 GiB for 128 of them.
    workspace = table.new_zeros(max(WORKSPACE_BYTES, heads // kv_heads * head_dim * 2**18), dtype=torch.uint8)
    attention = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    attention.plan(
        torch.arange(m + 1, dtype=torch.int32, device=table.device) * tokens,
        pad(held.sum(dim=1).cumsum(dim=0).int(), (1, 0)),
        table[held],
        (lengths - 1) % page_size + 1,
        *(heads, kv_heads, head_dim, page_size),
        causal=tokens > 1,
        window_left=window_left(problem),
        q_data_type=problem.query.dtype,
        kv_data_type=problem.key_cache.dtype,
    )
    query = problem.query.flatten(0, 1)

    def attend(*caches: Tensor) -> object:
        # Left to itself, it would run one more kernel to zero the result, and another for the values' scale.
        return attention.run(query, caches, k_scale=problem.k_scale, out=torch.empty_like(query))

    return Entry(
        attend,
        (problem.key_cache, problem.value_cache),
        lambda result: result.view_as(problem.query).float() * problem.v_scale,
        "" if problem.v_scale == 1 else "no V scale",
    )


def window_left(problem: Decode) -> int:
    """FlashInfer's window leaves the token itself out."""
    return (problem.window or 0) - 1
