"""Attention of each sequence's newest tokens over its KV cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..backend import SEVERAL_TOKENS
from ..runtime.operator import operator
from ..utils.checks import ACTIVATIONS, FP8, Checks
from .kv_cache.attention import LARGEST_HEAD_DIM as LARGEST_HEAD_DIM
from .kv_cache.attention import AttentionOperator, check_batch, check_settings
from .kv_cache.attention import CacheAttention as CacheAttention
from .kv_cache.checks import CacheScale


@operator
def attention_decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens: Tensor,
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
    """`softmax(logits) @ v` over the keys that each query token sees; zeros where it sees none.

    A logit is `scale * q·k`, then `softcap * tanh(logit / softcap)`, then minus `alibi_slopes[h] * distance`. The
    result has the query's shape with the values' width, and the query's dtype, or bfloat16 for an fp8 query. Slots and
    table entries past a sequence's end, or before its window, may hold anything.

    Args:
        query: [B, H, D], or [B, T, H, D] for each sequence's last T tokens. H is a multiple of Hkv, and D up to 576.
        key_cache: [pages, page_size, Hkv, D] in the query's dtype, fp8 or int8, with any strides. It is never copied.
        value_cache: likewise, with a width Dv of up to 512. For latent attention it is `key_cache[..., :Dv]`.
        seq_lens: [B] counts of keys, the query tokens' own included.
        block_table: [B, max_pages] page ids. Without it, page b is sequence b.
        scale: `D ** -0.5` by default.
        k_scale: multiplies the stored keys: a float, one element, [Hkv] or [pages, page_size, Hkv].
        v_scale: likewise, for the values.
        window: how many keys a token sees, itself included.
        softcap: the bound of the logits.
        sinks: [H] logits that join the softmax and carry no value.
        alibi_slopes: [H].
        return_lse: return `(out, lse)`, with the natural log of each softmax's sum: float32, the query's shape less D.
        out: shaped as the result, to fill and return.
    """
    check = Checks("attention_decode")
    check.tensor("query", query, (*ACTIVATIONS, FP8), ("B", "H", "D"), ("B", "T", "H", "D"))
    batch = query, key_cache, value_cache, seq_lens, block_table
    check_batch(check, *batch, query.shape[0])
    settings = check_settings(check, query, key_cache, scale, k_scale, v_scale, window, softcap, sinks, alibi_slopes)
    return _OPERATOR.run(check, (*batch, *settings), return_lse, out)


@dataclass(slots=True)
class AttentionDecode(CacheAttention):
    """The query is [B, H, D] or [B, T, H, D]."""

    @property
    def queries(self) -> Tensor:
        """The query as [B, T, H, D]."""
        return self.query[:, None] if self.query.ndim == 3 else self.query

    @property
    def tokens(self) -> int:
        """The number of query tokens in each sequence, T."""
        return 1 if self.query.ndim == 3 else self.query.shape[1]

    @property
    def reach(self) -> int:
        """The number of visible keys: how many of a sequence's last keys its T tokens see. No others may be read."""
        return self.capacity if self.window is None else min(self.window + self.tokens - 1, self.capacity)

    def options(self) -> frozenset[str]:
        options = CacheAttention.options(self)
        return options | SEVERAL_TOKENS if self.tokens > 1 else options

    def check_indices(self) -> None:
        self.check_sequences(Checks("attention_decode"), np.array(self.tokens))


_OPERATOR = AttentionOperator("attention_decode", AttentionDecode)
