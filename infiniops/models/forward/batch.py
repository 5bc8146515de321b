"""What the attention layers of one forward pass share: their caches, and where its tokens stand."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...nn import DecodeAttention, PagedKVCache
from .prefill_attention import PromptAttention

PAGE_SIZE = 16


@dataclass
class Step:
    layers: list[DecodeAttention]
    """One for each call of attention in a forward pass, in order; made in the first prefill, when the shapes show."""
    block_table: Tensor
    kv_cache: str | None
    positions: Tensor
    """[B, T]; 0 for padding."""
    slots: Tensor
    """[B * T]; -1 for padding."""
    seq_lens: Tensor | None = None
    """Set when decoding."""
    padded: bool = False
    longest: int = 0
    """Set for a prefill: the most tokens that a sequence may reach."""
    calls: int = 0

    @cached_property
    def in_order(self) -> Tensor:
        """Slots that keep the tokens as they come, padding included."""
        return torch.arange(len(self.slots), device=self.slots.device)

    @cached_property
    def attend_to_prompt(self) -> PromptAttention:
        return PromptAttention(self.slots.view_as(self.positions) >= 0, self.padded)

    def next_layer(self, key: Tensor, window: int | None, **options: Any) -> DecodeAttention:
        """The attention for this call, whose keys are like `key`, [..., Hkv, D]."""
        if self.calls == len(self.layers):
            sizes = (self.block_table.numel(), PAGE_SIZE, key.shape[-2], key.shape[-1])
            cache = PagedKVCache(*sizes, kv_cache=self.kv_cache, device=key.device, dtype=key.dtype)
            self.layers.append(DecodeAttention(cache, **options))
        layer, capacity = self.layers[self.calls], self.block_table.shape[1] * PAGE_SIZE
        layer.window = window if window and window < capacity else None  # The cache may have grown past it.
        self.calls += 1
        return layer
