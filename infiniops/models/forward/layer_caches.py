"""The paged KV caches of a model's attention modules."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ...nn import DecodeAttention, LatentKVCache, PagedKVCache, PrefillAttention
from .batch import Batch

PAGE_SIZE = 16


class LayerAttention:
    """One module's attention over its cache, for both kinds of batch."""

    def __init__(self, cache: PagedKVCache, window: int | None, **options: Any) -> None:
        self.cache, self._window = cache, window
        self._decode, self._prefill = DecodeAttention(cache, **options), PrefillAttention(cache, **options)

    def __call__(self, query: Tensor, batch: Batch) -> Tensor:
        """From [tokens, H, D] to [tokens, H, Dv]. The cache already holds the tokens' keys and values."""
        attention = self._decode if batch.query_starts is None else self._prefill
        starts = () if batch.query_starts is None else (batch.query_starts,)
        # A window that covers the whole cache has no effect, but the cache may have grown since the last pass.
        capacity = batch.block_table.shape[1] * PAGE_SIZE
        attention.window = self._window if self._window and self._window < capacity else None
        attended: Tensor = attention(query, batch.seq_lens, *starts, batch.block_table)
        return attended


class LayerCaches:
    """The attention of each module, by a key that identifies the module.

    A cache is allocated in the first prefill, because only the keys show its shape: the model may be a shard.
    """

    def __init__(self, kv_cache: str | None) -> None:
        self.kv_cache = kv_cache
        self.layers: dict[Hashable, LayerAttention] = {}

    def allocate(self, key: Tensor, value_dim: int, batch: Batch, *, latent: bool = False) -> PagedKVCache:
        """A cache for keys like `key`, [tokens, Hkv, D]."""
        sizes = (batch.block_table.numel(), PAGE_SIZE, key.shape[1], key.shape[2])
        kind = LatentKVCache if latent else PagedKVCache
        return kind(*sizes, value_dim=value_dim, kv_cache=self.kv_cache, device=key.device, dtype=key.dtype)

    def grow(self, batch_size: int, capacity: int) -> None:
        """Give each sequence, whose pages are consecutive, room for `capacity` tokens.

        The tensors are replaced one at a time, so that the old and the new caches are never both whole in memory.
        """
        for cache in dict.fromkeys(layer.cache for layer in self.layers.values()):  # Layers may share a cache.
            for name, old in list(cache.named_buffers()):
                new = old.new_zeros(batch_size, capacity // PAGE_SIZE, *old.shape[1:])
                new[:, : len(old) // batch_size] = old.unflatten(0, (batch_size, -1))
                setattr(cache, name, new.flatten(0, 1))
