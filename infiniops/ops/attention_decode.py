"""Attention of each sequence's newest token over its KV cache."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..backend import PLAIN
from .checks import ACTIVATIONS, FP8, INDICES, Checks
from .operator import Operands, Operator

LARGEST_HEAD_DIM = 256


def attention_decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    seq_lens: Tensor,
    block_table: Tensor | None = None,
    *,
    scale: float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q·k) @ v` over each sequence's keys, in the query's shape and dtype; zeros where it has none.

    Slots and table entries past a sequence's end may hold anything. Options not listed here are not implemented yet.

    Args:
        query: [B, H, D] or [B, 1, H, D], with H a multiple of Hkv and D up to 256.
        key_cache: [pages, page_size, Hkv, D] in the query's dtype, with any strides. It is never copied.
        value_cache: likewise.
        seq_lens: [B] counts of keys, the query token's own included.
        block_table: [B, max_pages] page ids. Without it, page b is sequence b.
        scale: `D ** -0.5` by default.
        out: shaped as the query, to fill and return.
    """
    check = Checks("attention_decode")
    check.absent(k_scale=k_scale, v_scale=v_scale, window=window, softcap=softcap, sinks=sinks)
    check.absent(alibi_slopes=alibi_slopes, return_lse=return_lse or None)
    check.tensor("query", query, (*ACTIVATIONS, FP8), ("B", "H", "D"), ("B", "T", "H", "D"))
    if query.dtype == FP8:
        raise check.unsupported("an fp8 query")
    if query.ndim == 4 and query.shape[1] != 1:
        raise check.unsupported("a query of several tokens")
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
    if not isinstance(scale, int | float | None):
        raise TypeError(check.wrong("scale", "a float", type(scale).__name__))
    check.out(out, query.dtype, shape)
    flat = (batch, heads, head_dim)
    query = query if query.ndim == 3 else query[:, 0]
    return _OPERATOR.result(
        query, key_cache, value_cache, seq_lens, block_table, scale, shape=shape, flat=flat, out=out
    )


def check_caches(
    check: Checks, key_cache: Tensor, value_cache: Tensor, dtype: torch.dtype, kv_heads: int | str, head_dim: int
) -> None:
    if isinstance(key_cache, Tensor) and key_cache.dtype in (torch.int8, FP8):
        raise check.unsupported("an 8-bit cache")
    check.tensor("key_cache", key_cache, (dtype,), ("pages", "page_size", kv_heads, head_dim))
    check.tensor("value_cache", value_cache, (dtype,), tuple(key_cache.shape))


@dataclass(slots=True)
class AttentionDecode(Operands):
    """On a GPU, lengths and page ids are unchecked: a kernel clamps them to `capacity` and to the cache's pages."""

    query: Tensor
    """[B, H, D]."""
    key_cache: Tensor
    value_cache: Tensor
    seq_lens: Tensor
    block_table: Tensor | None
    given_scale: float | None

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[2]) if self.given_scale is None else self.given_scale

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        pages, page_size = self.key_cache.shape[:2]
        return (pages > 0) * page_size * (1 if self.block_table is None else self.block_table.shape[1])

    def describe(self) -> tuple[Tensor, tuple[int, ...], str]:
        return self.query, (self.query.shape[1], *self.key_cache.shape[2:]), PLAIN

    def allocate(self) -> tuple[Tensor, ...]:
        return (self.query.new_empty(self.query.shape),)

    def check_indices(self) -> None:
        check, lengths = Checks("attention_decode"), self.seq_lens.numpy()
        if (bad := lengths[(lengths < 0) | (lengths > self.capacity)]).size:
            raise ValueError(check.wrong("seq_lens", f"from 0 to {self.capacity}", bad[0]))
        if self.block_table is not None:
            table, (pages, page_size) = self.block_table.numpy(), self.key_cache.shape[:2]
            live = table[np.arange(table.shape[1]) * page_size < lengths[:, None]]
            if (bad := live[(live < 0) | (live >= pages)]).size:
                raise ValueError(check.wrong("block_table", f"from 0 to {pages - 1} within a sequence", bad[0]))


_OPERATOR = Operator(
    "attention_decode",
    AttentionDecode,
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor seq_lens, Tensor? block_table, float? scale",
)
