"""Attention of a ragged batch of new tokens over their sequences' KV caches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..runtime.operator import operator
from ..utils.checks import ACTIVATIONS, FP8, INDICES, Checks
from .kv_cache.attention import AttentionOperator, CacheAttention, check_batch, check_settings
from .kv_cache.checks import CacheScale


@operator
def attention_prefill(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor,
    block_table: Tensor | None = None,
    *,
    scale: float | None = None,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention_decode` for sequences that each have any number of new tokens, none or one included.

    A sequence's new tokens are its last, causal among themselves, and already in the cache. The result is
    [tokens, H, Dv], and the lse is [tokens, H]. A token of no sequence is padding: it gives zeros and an lse of -inf.

    Args:
        query: [tokens, H, D], the sequences' new tokens end to end.
        key_cache: as in `attention_decode`, like `value_cache`, `seq_lens`, `block_table` and every keyword.
        query_starts: [B + 1]. Sequence b has the tokens from `query_starts[b]` up to `query_starts[b + 1]`.
    """
    check = Checks("attention_prefill")
    check.tensor("query", query, (*ACTIVATIONS, FP8), ("tokens", "H", "D"))
    batch = query, key_cache, value_cache, seq_lens, block_table
    check_batch(check, *batch, "B")
    check.tensor("query_starts", query_starts, INDICES, (seq_lens.shape[0] + 1,))
    settings = check_settings(check, query, key_cache, scale, k_scale, v_scale, window, softcap, sinks, alibi_slopes)
    return _OPERATOR.run(check, (*batch, *settings, query_starts), return_lse, out)


@dataclass(slots=True)
class AttentionPrefill(CacheAttention):
    """The query is [tokens, H, D]. Padding gives zeros and an lse of -inf, even with sinks.

    A sequence with T new tokens sees only its last `window + T - 1` keys, and none if T is 0. No others may be read.
    """

    query_starts: Tensor
    """[B + 1]. On a GPU it is unchecked: a kernel clamps it to [0, tokens], and takes a falling pair as no tokens."""

    def check_indices(self) -> None:
        check, starts, tokens = Checks("attention_prefill"), self.query_starts.numpy(), len(self.query)
        if (bad := starts[(starts < 0) | (starts > tokens)]).size:
            raise ValueError(check.wrong("query_starts", f"from 0 to {tokens}", bad[0]))
        counts = np.diff(starts).astype(np.int64)
        if (falls := np.flatnonzero(counts < 0)).size:
            raise ValueError(check.wrong("query_starts", "in order", "{} before {}".format(*starts[falls[0] :])))
        self.check_sequences(check, counts)


_OPERATOR = AttentionOperator("attention_prefill", AttentionPrefill, ", Tensor query_starts")
