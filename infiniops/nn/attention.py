"""A paged KV cache, and decode attention over it."""

import torch
from torch import Tensor, nn

from ..device import DeviceLike
from ..ops.attention_decode import attention_decode
from ..ops.write_kv_cache import write_kv_cache


class PagedKVCache(nn.Module):
    """One layer's keys and values, each [pages, page_size, kv_heads, head_dim].

    The caller's block table says which pages belong to which sequence, so one table serves all of a model's layers.
    The contents are working memory: they move with the module but stay out of its state dict.
    """

    keys: Tensor
    values: Tensor

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name in ("keys", "values"):
            contents = torch.zeros(pages, page_size, kv_heads, head_dim, device=device, dtype=dtype)
            self.register_buffer(name, contents, persistent=False)

    def slots(self, block_table: Tensor, positions: Tensor) -> Tensor:
        """The slots of `positions`, [B] or [B, T], in each sequence. A negative position gets -1, which is skipped."""
        page_size = self.keys.shape[1]
        columns = positions.clamp(min=0).long() // page_size
        pages = block_table.gather(1, columns if positions.ndim == 2 else columns[:, None]).view_as(positions)
        return (pages.long() * page_size + positions % page_size).where(positions >= 0, -1)

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Store `key` and `value`, [tokens, kv_heads, head_dim], at `slots`, [tokens]."""
        write_kv_cache(key, value, self.keys, self.values, slots)

    def extra_repr(self) -> str:
        return "pages={}, page_size={}, kv_heads={}, head_dim={}".format(*self.keys.shape)


class DecodeAttention(nn.Module):
    """Attention of each sequence's newest token over a cache that already holds that token's key and value."""

    def __init__(self, cache: PagedKVCache, *, scale: float | None = None) -> None:
        super().__init__()
        self.cache, self.scale = cache, scale

    def forward(self, query: Tensor, seq_lens: Tensor, block_table: Tensor | None = None) -> Tensor:
        return attention_decode(query, self.cache.keys, self.cache.values, seq_lens, block_table, scale=self.scale)
