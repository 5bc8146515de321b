"""Paged KV caches, and attention over them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..config import QuantizationConfig
from ..device import DeviceLike
from ..ops.attention_decode import attention_decode
from ..ops.attention_prefill import attention_prefill
from ..ops.write_kv_cache import write_kv_cache
from ..utils.checks import FP8
from .quantized_module import QuantizedModule, keeping_dtypes

_CODES = {"fp8": FP8, "int8": torch.int8}


class PagedKVCache(QuantizedModule):
    """One layer's keys and values, each [pages, page_size, kv_heads, head_dim], unless the values have a `value_dim`.

    The caller's block table says which pages belong to which sequence, so one table serves all of a model's layers.
    The contents are working memory: they move with the module but stay out of its state dict.

    With `kv_cache` "fp8" or "int8", or a config that says so, they are 8-bit codes whatever the `dtype`, and `write`
    computes `k_scale` and `v_scale`, each float32 [pages, page_size, kv_heads].
    """

    keys: Tensor
    values: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        kv_cache: str | QuantizationConfig | None = None,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        config = kv_cache if isinstance(kv_cache, QuantizationConfig) else QuantizationConfig(kv_cache=kv_cache)
        self.kv_cache, slots = config.kv_cache, (pages, page_size, kv_heads)
        dtype = _CODES[self.kv_cache] if self.kv_cache else dtype
        self.register_buffer("keys", torch.zeros(*slots, head_dim, device=device, dtype=dtype), persistent=False)
        scale = torch.ones(slots, device=device, dtype=torch.float32) if self.kv_cache else None
        self.register_buffer("k_scale", scale, persistent=False)
        self._add_values(head_dim if value_dim is None else value_dim)

    def slots(self, block_table: Tensor, positions: Tensor) -> Tensor:
        """The slots of `positions`, [B] or [B, T], in each sequence. A negative position gets -1, which is skipped."""
        page_size = self.keys.shape[1]
        columns = positions.clamp(min=0).long() // page_size
        pages = block_table.gather(1, columns if positions.ndim == 2 else columns[:, None]).view_as(positions)
        return (pages.long() * page_size + positions % page_size).where(positions >= 0, -1)

    def write(self, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
        """Store `key` and `value`, [tokens, kv_heads, width], at `slots`, [tokens]."""
        write_kv_cache(key, value, self.keys, self.values, slots, k_scale=self.k_scale, v_scale=self.v_scale)

    def extra_repr(self) -> str:
        sizes = "pages={}, page_size={}, kv_heads={}, head_dim={}".format(*self.keys.shape)
        if self.values.shape != self.keys.shape:
            sizes += f", value_dim={self.values.shape[3]}"
        return f"{sizes}, kv_cache={self.kv_cache}" if self.kv_cache else sizes

    def _add_values(self, value_dim: int) -> None:
        self.register_buffer("values", self.keys.new_zeros(*self.keys.shape[:3], value_dim), persistent=False)
        self.register_buffer("v_scale", None if self.k_scale is None else self.k_scale.clone(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cache of more than 8 bits follows the model's dtype."""
        return super()._apply(fn, recurse) if self.keys.itemsize == 1 else nn.Module._apply(self, fn, recurse)


class LatentKVCache(PagedKVCache):
    """The cache of latent attention (MLA). Its values are its keys' first `value_dim` columns, and take no memory."""

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self.keys[..., : self.value_dim]

    @property
    def v_scale(self) -> Tensor | None:  # type: ignore[override]
        return self.k_scale

    def write(self, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
        """Store `key`, [tokens, kv_heads, head_dim], at `slots`, [tokens]. `value` must be None."""
        write_kv_cache(key, value, self.keys, None, slots, k_scale=self.k_scale)

    def _add_values(self, value_dim: int) -> None:
        if not 0 < value_dim <= self.keys.shape[3]:
            raise ValueError(f"LatentKVCache: value_dim must be from 1 to {self.keys.shape[3]}, got {value_dim}")
        self.value_dim = value_dim


class _CacheAttention(nn.Module):
    """A cache, and the options of attention over it."""

    sinks: Tensor | None
    alibi_slopes: Tensor | None

    def __init__(
        self,
        cache: PagedKVCache,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(cache, PagedKVCache):
            raise TypeError(f"{type(self).__name__}: cache must be a PagedKVCache, got {type(cache).__name__}")
        self.cache, self.scale, self.window, self.softcap = cache, scale, window, softcap
        for name, each in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
            self.register_buffer(name, each.detach() if isinstance(each, Tensor) else each, persistent=False)

    def _attend(self, attention: Callable[..., Any], query: Tensor, *batch: Tensor | None, return_lse: bool) -> Any:
        return attention(
            query,
            self.cache.keys,
            self.cache.values,
            *batch,
            scale=self.scale,
            k_scale=self.cache.k_scale,
            v_scale=self.cache.v_scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
            alibi_slopes=self.alibi_slopes,
            return_lse=return_lse,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Slopes are never cast, because their rounding error would be multiplied by the distance."""
        return super()._apply(keeping_dtypes(self, fn), recurse)


class DecodeAttention(_CacheAttention):
    """Attention of each sequence's newest tokens over a cache that already holds their keys and values.

    The options are `attention_decode`'s. `sinks` and `alibi_slopes` move with the module, but keep their dtypes and
    stay out of its state dict.
    """

    def forward(
        self, query: Tensor, seq_lens: Tensor, block_table: Tensor | None = None, *, return_lse: bool = False
    ) -> Any:
        return self._attend(attention_decode, query, seq_lens, block_table, return_lse=return_lse)


class PrefillAttention(_CacheAttention):
    """`DecodeAttention` for sequences that each have any number of new tokens, as in `attention_prefill`."""

    def forward(
        self,
        query: Tensor,
        seq_lens: Tensor,
        query_starts: Tensor,
        block_table: Tensor | None = None,
        *,
        return_lse: bool = False,
    ) -> Any:
        return self._attend(attention_prefill, query, seq_lens, query_starts, block_table, return_lse=return_lse)
