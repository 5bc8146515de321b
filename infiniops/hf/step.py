"""What the attention layers of one forward pass share: their caches, and where its tokens stand."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..nn import DecodeAttention, PagedKVCache

PAGE_SIZE = 16
_QUERIES_AT_ONCE = 512
"""Bounds the memory of a prompt's logits, where they have to be written out."""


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
    """Set for a prefill: the most tokens that a sequence will reach."""
    calls: int = 0
    _masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)

    @cached_property
    def in_order(self) -> Tensor:
        """Slots that keep the tokens as they come, padding included."""
        return torch.arange(len(self.slots), device=self.slots.device)

    def next_layer(self, key: Tensor, window: int | None, **options: Any) -> DecodeAttention:
        """The attention for this call, whose keys are like `key`, [..., Hkv, D]."""
        if self.calls == len(self.layers):
            sizes = (self.block_table.numel(), PAGE_SIZE, key.shape[-2], key.shape[-1])
            cache = PagedKVCache(*sizes, kv_cache=self.kv_cache, device=key.device, dtype=key.dtype)
            binds = window and window < self.block_table.shape[1] * PAGE_SIZE
            self.layers.append(DecodeAttention(cache, window=window if binds else None, **options))
        self.calls += 1
        return self.layers[self.calls - 1]

    def attend_to_prompt(self, layer: DecodeAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From [B, heads, T, D] to [B, T, H, D]. A layer may ask about only the last tokens."""
        queries, length = query.shape[2], key.shape[2]
        window = layer.window if layer.window and layer.window < length else None
        plain = layer.softcap is None and layer.sinks is None
        if plain and queries == length and not self.padded and window is None:
            out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
            return out.transpose(1, 2).contiguous()
        if (queries, window) not in self._masks:
            self._masks[queries, window] = self._mask(queries, window, query.dtype)
        mask = self._masks[queries, window]
        # PyTorch's kernels for masks take no grouped heads; it would write all the logits out instead.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        if plain:
            out = scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
        else:
            pieces = zip(query.split(_QUERIES_AT_ONCE, dim=2), mask.split(_QUERIES_AT_ONCE, dim=2), strict=True)
            out = torch.cat([_attend_by_logits(layer, piece, key, value, rows) for piece, rows in pieces], dim=2)
        return out.transpose(1, 2).contiguous()

    def _mask(self, queries: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """[B, 1, queries, T], to add to the logits. Padding sees itself, as a row that sees nothing becomes NaN."""
        keys = torch.arange(self.positions.shape[1], device=self.positions.device)
        distance, live = keys[-queries:, None] - keys, self.slots.view_as(self.positions) >= 0
        seen = (distance > 0) & live[:, None, :]
        if window is not None:
            seen &= self.positions[:, None, :] > self.positions[:, -queries:, None] - window
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~(seen | (distance == 0)), -torch.inf)[:, None]


def _attend_by_logits(layer: DecodeAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """For soft caps and sinks, which PyTorch's attention lacks."""
    logits = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if layer.scale is None else layer.scale)
    if layer.softcap is not None:
        logits = layer.softcap * (logits / layer.softcap).tanh()
    total = logits.add_(mask).logsumexp(dim=-1, keepdim=True)
    if layer.sinks is not None:
        total = total.logaddexp(layer.sinks.float()[:, None, None])
    return (logits - total).exp().to(value.dtype) @ value
