"""FlashInfer's paged decoding on tensor cores."""

import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper

from ..problem import Entry
from ..problems.attention import HEADS, KV_HEADS, PAGE_SIZE, Decode

WORKSPACE_BYTES = 256 * 2**20


def enter(problem: Decode) -> Entry:
    table, dtype = problem.block_table, problem.query.dtype
    workspace = table.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    decoder = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
    starts = torch.arange(problem.m + 1, dtype=table.dtype, device=table.device) * table.shape[1]
    in_last_page = (problem.seq_lens - 1) % PAGE_SIZE + 1
    sizes = HEADS, KV_HEADS, problem.head_dim, PAGE_SIZE
    decoder.plan(starts, table.flatten(), in_last_page, *sizes, q_data_type=dtype, kv_data_type=dtype)
    return Entry(lambda *caches: decoder.run(problem.query, caches), (problem.key_cache, problem.value_cache))
