"""FlashInfer's other paged decoding kernel, XQA."""

import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

from ..problem import Entry
from ..problems.attention import Decode
from .flashinfer import WORKSPACE_BYTES


def enter(problem: Decode) -> Entry:
    workspace = problem.query.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    rest = workspace, problem.block_table, problem.seq_lens, problem.context, problem.head_dim**-0.5
    return Entry(
        lambda *caches: xqa_batch_decode_with_kv_cache(problem.query, caches, *rest),
        (problem.key_cache, problem.value_cache),
    )
