"""The paged KV caches of a model's attention modules."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ...nn import DecodeAttention, LatentKVCache, PagedKVCache, PrefillAttention
from ...nn.functional import rotate_and_attend, rotate_and_cache
from .batch import Batch

PAGE_SIZE = 16


class LayerAttention:
    """One module's attention over its cache, for both kinds of batch."""

    def __init__(self, cache: PagedKVCache, window: int | None, **options: Any) -> None:
        self.cache, self._window, self._options = cache, window, options
        self._decode, self._prefill = DecodeAttention(cache, **options), PrefillAttention(cache, **options)

    def __call__(self, query: Tensor, batch: Batch) -> Tensor:
        """From [tokens, H, D] to [tokens, H, Dv]. The cache already holds the tokens' keys and values."""
        attention = self._decode if batch.query_starts is None else self._prefill
        starts = () if batch.query_starts is None else (batch.query_starts,)
        attention.window = self._window_for(batch)
        attended: Tensor = attention(query, batch.seq_lens, *starts, batch.block_table)
        return attended

    def rotate_and_attend(
        self, query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor, batch: Batch, **qk_norm: Any
    ) -> Tensor:
        """Apply the rotary embedding, write to the cache, and attend. The inputs are [tokens, heads, D]."""
        operands = query, key, value, cos, sin, self.cache.keys, self.cache.values, batch.slots
        options: dict[str, Any] = qk_norm | {"k_scale": self.cache.k_scale, "v_scale": self.cache.v_scale}
        # A CPU has no fused kernel, and replays the two operators without checking their arguments again.
        if batch.query_starts is not None or query.is_cpu:
            return self(rotate_and_cache(*operands, **options), batch)
        options |= self._options | {"window": self._window_for(batch)}
        return rotate_and_attend(*operands, batch.seq_lens, batch.block_table, **options)

    def _window_for(self, batch: Batch) -> int | None:
        """A window that covers the whole cache has no effect, but the cache may have grown since the last pass."""
        return self._window if self._window and self._window < batch.block_table.shape[1] * PAGE_SIZE else None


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
