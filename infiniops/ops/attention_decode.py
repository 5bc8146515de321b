"""Attention of each sequence's newest tokens over its KV cache."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backend import ALIBI, LOG_SUM_EXP, PLAIN, SEVERAL_TOKENS, SINKS, SOFTCAP, WINDOW, Attention
from ..runtime.operands import Operands
from ..runtime.operator import Operator, fill, operator
from ..utils.checks import ACTIVATIONS, FLOATS, FP8, INDICES, Checks
from .kv_cache.checks import CacheScale, cache_options, check_caches, split_scale

LARGEST_HEAD_DIM = 256
_SOFTCAP_LIMIT = 2.0**50
"""The soft cap is clamped between this and its reciprocal. Beyond them results do not change, but float32 overflows."""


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
    result has the query's shape and dtype, or is bfloat16 for an fp8 query. Slots and table entries past a sequence's
    end, or before its window, may hold anything.

    Args:
        query: [B, H, D], or [B, T, H, D] for each sequence's last T tokens. H is a multiple of Hkv, and D up to 256.
        key_cache: [pages, page_size, Hkv, D] in the query's dtype, fp8 or int8, with any strides. It is never copied.
        value_cache: likewise, in the same dtype.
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
    shape = tuple(query.shape)
    batch, heads, head_dim = shape[0], shape[-2], shape[-1]
    if not 0 < head_dim <= LARGEST_HEAD_DIM:
        raise ValueError(check.wrong("query's last size D", f"from 1 to {LARGEST_HEAD_DIM}", head_dim))
    check_caches(check, key_cache, value_cache, query.dtype, "Hkv", head_dim)
    pages, _, kv_heads, _ = key_cache.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(check.wrong("query's heads", f"a multiple of key_cache's {kv_heads}", heads))
    check.tensor("seq_lens", seq_lens, INDICES, (batch,))
    if block_table is not None:
        check.tensor("block_table", block_table, INDICES, (batch, "max_pages"))
    elif pages < batch:
        raise ValueError(check.wrong("key_cache", f"at least {batch} pages long without a block_table", pages))
    scale = 1 / math.sqrt(head_dim) if scale is None else check.number("scale", scale)
    k_scale, k_factor = split_scale(check, "k_scale", k_scale, key_cache)
    v_scale, v_factor = split_scale(check, "v_scale", v_scale, key_cache)
    if window is not None and (window := check.integer("window", window)) < 1:
        raise ValueError(check.wrong("window", "None or at least 1", window))
    if softcap is not None and not 0 < (softcap := check.number("softcap", softcap)) < math.inf:
        raise ValueError(check.wrong("softcap", "None, or finite and above 0", softcap))
    softcap = softcap and min(max(softcap, 1 / _SOFTCAP_LIMIT), _SOFTCAP_LIMIT)
    for name, each in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
        if each is not None:
            check.tensor(name, each, FLOATS, (heads,))
    check.out(out, _result_dtype(query), shape)

    args = (query, key_cache, value_cache, seq_lens, block_table, scale * k_factor, v_factor, window, softcap)
    tensors = map(_readable, (k_scale, v_scale, sinks, alibi_slopes))
    if not return_lse:
        return _OPERATOR.result(*args, *tensors, shape=shape, flat=shape, out=out)
    result, lse = _WITH_LSE(*args, *tensors)
    return fill(out, result), lse


def _result_dtype(query: Tensor) -> torch.dtype:
    return torch.bfloat16 if query.dtype == FP8 else query.dtype


def _readable(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype in ACTIVATIONS else tensor.float()


@dataclass(slots=True)
class AttentionDecode(Operands):
    """The outputs are the result and, with the option `LOG_SUM_EXP`, the lse.

    On a GPU, lengths and page ids are unchecked: a kernel clamps them to `capacity` and to the cache's pages. The last
    four operands are float16, bfloat16 or float32, each as the caller gave it.
    """

    query: Tensor
    """[B, H, D] or [B, T, H, D]."""
    key_cache: Tensor
    value_cache: Tensor
    seq_lens: Tensor
    block_table: Tensor | None
    scale: float
    """The factor of q·k. It includes a `k_scale` that was given as a number."""
    v_factor: float
    """The factor of the result, which is a `v_scale` that was given as a number."""
    window: int | None
    softcap: float | None
    k_scale: Tensor | None
    """[Hkv] or [pages, page_size, Hkv]."""
    v_scale: Tensor | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None

    @property
    def queries(self) -> Tensor:
        """The query as [B, T, H, D]."""
        return self.query[:, None] if self.query.ndim == 3 else self.query

    @property
    def tokens(self) -> int:
        """The number of query tokens in each sequence, T."""
        return 1 if self.query.ndim == 3 else self.query.shape[1]

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        pages, page_size = self.key_cache.shape[:2]
        return (pages > 0) * page_size * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def reach(self) -> int:
        """The number of visible keys: how many of a sequence's last keys its T tokens see. No others may be read."""
        return self.capacity if self.window is None else min(self.window + self.tokens - 1, self.capacity)

    def describe(self) -> tuple[Tensor, Attention, str]:
        return self.query, Attention(self.query.shape[-2], *self.key_cache.shape[2:]), PLAIN

    def options(self) -> frozenset[str]:
        scaled = self.k_scale is not None or self.v_scale is not None or self.v_factor != 1
        given = ((WINDOW, self.window), (SOFTCAP, self.softcap), (SINKS, self.sinks), (ALIBI, self.alibi_slopes))
        options = cache_options(self.key_cache, scaled).union(*(option for option, each in given if each is not None))
        return options | SEVERAL_TOKENS if self.tokens > 1 else options

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.query.new_empty(self.query.shape, dtype=_result_dtype(self.query)),)

    def check_indices(self) -> None:
        check, lengths = Checks("attention_decode"), self.seq_lens.numpy()
        if (bad := lengths[(lengths < 0) | (lengths > self.capacity)]).size:
            raise ValueError(check.wrong("seq_lens", f"from 0 to {self.capacity}", bad[0]))
        if self.block_table is not None:
            table, (pages, page_size) = self.block_table.numpy(), self.key_cache.shape[:2]
            starts, ends = np.arange(table.shape[1]) * page_size, lengths.astype(np.int64)[:, None]
            visible_pages = table[(starts < ends) & (starts + page_size > ends - self.reach)]
            if (bad := visible_pages[(visible_pages < 0) | (visible_pages >= pages)]).size:
                raise ValueError(check.wrong("block_table", f"from 0 to {pages - 1} within a sequence", bad[0]))


class _WithLse(AttentionDecode):
    def options(self) -> frozenset[str]:
        return super().options() | LOG_SUM_EXP

    def allocate(self) -> tuple[Tensor, ...]:
        return (*super().allocate(), self.query.new_empty(self.query.shape[:-1], dtype=torch.float32))


_PARAMETERS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor seq_lens, Tensor? block_table, float scale, "
    "float v_factor, SymInt? window, float? softcap, Tensor? k_scale, Tensor? v_scale, Tensor? sinks, "
    "Tensor? alibi_slopes"
)
_OPERATOR = Operator("attention_decode", AttentionDecode, _PARAMETERS)
_WITH_LSE = Operator("attention_decode.with_lse", _WithLse, _PARAMETERS, results=2)
