"""A decoding step's rotary embedding, cache write and attention, with Llama-3-8B's heads."""

import torch
from torch import Tensor

from ...ops.rotate_and_attend import rotate_and_attend
from ...runtime.dispatch import use_backend
from .attention import HEADS, KV_HEADS, PAGE_SIZE, Decode
from .problem import Entry


class RotateAndAttend(Decode):
    """The new token is the last of each sequence's `context` keys."""

    def __init__(self, device: torch.device, m: int, context: int, head_dim: int) -> None:
        super().__init__(device, m, context, head_dim)
        self.heads, angles = self._normal(m, HEADS + 2 * KV_HEADS, head_dim), self._normal(m, head_dim)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.slots = self.block_table[:, -1] * PAGE_SIZE + (context - 1) % PAGE_SIZE

    def entry(self) -> Entry:
        return Entry(self._attend, (self.key_cache, self.value_cache))

    def reference(self) -> Tensor:
        with use_backend("reference"):
            return self._attend(self.key_cache.float(), self.value_cache.float())

    def _attend(self, keys: Tensor, values: Tensor) -> Tensor:
        query, key, value = self.heads.to(keys.dtype).split_with_sizes([HEADS, KV_HEADS, KV_HEADS], dim=1)
        batch = self.slots, self.seq_lens, self.block_table
        return rotate_and_attend(query, key, value, self.cos, self.sin, keys, values, *batch)
