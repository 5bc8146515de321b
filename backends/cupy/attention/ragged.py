"""The operands of ragged attention as its kernels receive them. A decoding batch is a ragged one with no starts."""

from typing import NamedTuple

import torch

from infiniops.ops.attention_prefill import AttentionPrefill
from infiniops.ops.kv_cache.attention import CacheAttention

from ..jit.arguments import dtype_of, view
from ..jit.compiler import Setting
from ..jit.kernel import Field

MOST_POSITIONS = 2**30
"""Keys and query rows are counted in 32 bits."""


class RaggedBatch(NamedTuple):
    tokens: int
    most_tokens: int
    """No sequence has more query tokens than this."""
    capacity: int
    window: int
    query_starts: tuple[Field, ...]
    """The fields of `QueryStarts`."""
    start_dtype: torch.dtype
    views: tuple[Field, ...]
    """The views of the query, the keys, the values, their scales, the block table and the slopes."""
    types: dict[str, Setting]
    """The types of those views."""
    floats: tuple[float, ...]


def ragged_batch(operands: CacheAttention) -> RaggedBatch:
    query, batch, table = operands.query, len(operands.seq_lens), operands.block_table
    tokens = query.shape[:-2].numel()
    if isinstance(operands, AttentionPrefill):
        starts, query_view, most_tokens = operands.query_starts, view(query, rank=4), tokens
    else:
        # The kernels index token t of sequence b as (b, b T + t), which the first stride makes up for.
        most_tokens, token_stride = (query.shape[1], query.stride(1)) if query.ndim == 4 else (1, 0)
        starts, query_view = (
            None,
            (query, query.stride(0) - most_tokens * token_stride, token_stride, *query.stride()[-2:]),
        )
    views = (
        *(*query_view, *view(operands.key_cache), *view(operands.value_cache)),
        *(*view(operands.k_scale, rank=3), *view(operands.v_scale, rank=3)),
        *(*view(table, rank=2), *view(operands.alibi_slopes)),
    )
    types: dict[str, Setting] = {
        "Query": query.dtype,
        "Cached": operands.key_cache.dtype,
        "KeyScale": dtype_of(operands.k_scale),
        "ValueScale": dtype_of(operands.v_scale),
        "Page": dtype_of(table, torch.int32),
        "Slope": dtype_of(operands.alibi_slopes),
    }
    capacity, window = (min(each, MOST_POSITIONS) for each in (operands.capacity, operands.window or MOST_POSITIONS))
    query_starts, start_dtype = (*view(starts), batch, tokens), dtype_of(starts, torch.int32)
    floats = operands.scale, operands.softcap or 0, operands.v_factor
    return RaggedBatch(tokens, most_tokens, capacity, window, query_starts, start_dtype, views, types, floats)
