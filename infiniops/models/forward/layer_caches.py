"""The paged KV caches of a model's attention modules."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ...nn import DecodeAttention, PagedKVCache
from .batch import Batch

PAGE_SIZE = 16


class LayerCaches:
    """Each attention module has a cache of its own, inside the `DecodeAttention` that reads it.

    A cache is allocated in the first prefill, because only the keys show its shape: the model may be a shard.
    """

    def __init__(self, kv_cache: str | None) -> None:
        self._kv_cache = kv_cache
        self.layers: dict[Hashable, DecodeAttention] = {}

    def attention_for(
        self, owner: Hashable, key: Tensor, batch: Batch, *, window: int | None, **options: Any
    ) -> DecodeAttention:
        """The attention of the module that `owner` identifies, whose keys are like `key`, [..., Hkv, D]."""
        if owner not in self.layers:
            sizes = (batch.block_table.numel(), PAGE_SIZE, key.shape[-2], key.shape[-1])
            cache = PagedKVCache(*sizes, kv_cache=self._kv_cache, device=key.device, dtype=key.dtype)
            self.layers[owner] = DecodeAttention(cache, **options)
        layer, capacity = self.layers[owner], batch.block_table.shape[1] * PAGE_SIZE
        # A window that covers the whole cache has no effect, but the cache may have grown since the last pass.
        layer.window = window if window and window < capacity else None
        return layer

    def grow(self, batch_size: int, capacity: int) -> None:
        """Give each sequence, whose pages are consecutive, room for `capacity` tokens.

        The tensors are replaced one at a time, so that the old and the new caches are never both whole in memory.
        """
        for layer in self.layers.values():
            for name, old in list(layer.cache.named_buffers()):
                new = old.new_zeros(batch_size, capacity // PAGE_SIZE, *old.shape[1:])
                new[:, : len(old) // batch_size] = old.unflatten(0, (batch_size, -1))
                setattr(layer.cache, name, new.flatten(0, 1))
