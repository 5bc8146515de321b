"""Reading and writing a paged bfloat16 cache, with Llama-3-8B's heads."""

import torch
from torch import Tensor

from ...ops.attention_decode import attention_decode
from ...ops.write_kv_cache import write_kv_cache
from ...planning import ceil_div
from ..problem import Entry, Problem

HEADS, KV_HEADS, PAGE_SIZE = 32, 8, 16


class Decode(Problem):
    """One new token for each of M sequences of `context` keys, whose pages are shuffled."""

    def __init__(self, device: torch.device, m: int, context: int, head_dim: int) -> None:
        super().__init__(device)
        self.m, self.context, self.head_dim = m, context, head_dim
        pages = m * ceil_div(context, PAGE_SIZE)
        self.query = self._normal(m, HEADS, head_dim)
        self.key_cache, self.value_cache = (self._normal(pages, PAGE_SIZE, KV_HEADS, head_dim) for _ in range(2))
        self.block_table = self._shuffled(pages).view(m, -1)
        self.seq_lens = self.block_table.new_full((m,), context)
        self.flops = 4 * m * HEADS * context * head_dim
        self.nbytes = 2 * m * (context * KV_HEADS + HEADS) * head_dim * self.query.itemsize

    def entry(self) -> Entry:
        def attend(keys: Tensor, values: Tensor) -> object:
            return attention_decode(self.query, keys, values, self.seq_lens, self.block_table)

        return Entry(attend, (self.key_cache, self.value_cache))

    def reference(self) -> Tensor:
        queries = self.query.float().view(self.m, KV_HEADS, -1, self.head_dim)
        logits = queries @ self.dense(self.key_cache).float().mT
        weights = torch.softmax(logits / self.head_dim**0.5, dim=-1)
        return (weights @ self.dense(self.value_cache).float()).flatten(1, 2)

    def dense(self, cache: Tensor) -> Tensor:
        """[M, Hkv, context, D]."""
        return cache[self.block_table].flatten(1, 2)[:, : self.context].transpose(1, 2).contiguous()


class CacheWrite(Problem):
    """The keys and values of M tokens, written to shuffled slots."""

    def __init__(self, device: torch.device, m: int, head_dim: int) -> None:
        super().__init__(device)
        self.pages = ceil_div(m, PAGE_SIZE)
        self.keys_and_values = self._normal(2, m, KV_HEADS, head_dim)
        self.slots = self._shuffled(self.pages * PAGE_SIZE)[:m]
        self.nbytes = 2 * self.keys_and_values.nbytes + self.slots.nbytes

    def entry(self) -> Entry:
        def write(new: Tensor, caches: Tensor) -> Tensor:
            write_kv_cache(new[0], new[1], caches[0], caches[1], self.slots)
            return caches

        # Each contender gets empty caches, or it would be credited with another's writes.
        empty = self.keys_and_values.new_zeros(2, self.pages, PAGE_SIZE, *self.keys_and_values.shape[2:])
        return Entry(write, (self.keys_and_values, empty), lambda caches: caches.flatten(1, 2)[:, self.slots])

    def reference(self) -> Tensor:
        return self.keys_and_values.float()
