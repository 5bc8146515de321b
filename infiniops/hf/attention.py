"""The attention function that a model's layers call while we generate.

The model runs without a `transformers` cache or mask. Each forward pass brings a `Step` as a keyword argument, which
`transformers` hands down to every attention layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..nn import DecodeAttention, PagedKVCache
from .support import check_attention

PAGE_SIZE = 16
_NAME = "infiniops"
_locks: "WeakValueDictionary[int, Lock]" = WeakValueDictionary()


@dataclass
class Step:
    layers: list[DecodeAttention]
    """One for each call of attention in a forward pass, in order; made in the first prefill, when the shapes show."""
    block_table: Tensor
    positions: Tensor
    """[B, T]; negative for padding."""
    seq_lens: Tensor | None = None
    """Set when decoding."""
    padded: bool = False
    longest: int = 0
    """Set for a prefill: the most tokens that a sequence will reach."""
    calls: int = 0
    slots: Tensor | None = None


@contextmanager
def our_attention(model: Any) -> Iterator[None]:
    """Route the model's attention here for a while, so that at other times it stays an ordinary model."""
    config = model.config.get_text_config(decoder=True)
    with _locks.setdefault(id(config), Lock()):
        usual, config._attn_implementation = config._attn_implementation, _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and returns [B, T, H, D]."""
    step: Step | None = options.get("infiniops_step")
    if step is None:
        raise NotImplementedError(
            f"hf.generate: {type(module).__name__} was called without the model's keyword arguments; either the model "
            "does not pass them down, or another thread ran it during generate"
        )
    if step.seq_lens is None:
        check_attention(module, key, value, attention_mask, options, step.longest)
    if step.calls == len(step.layers):
        _, kv_heads, _, head_dim = key.shape
        cache = PagedKVCache(
            step.block_table.numel(), PAGE_SIZE, kv_heads, head_dim, device=key.device, dtype=key.dtype
        )
        step.layers.append(DecodeAttention(cache, scale=options.get("scaling")))
    layer = step.layers[step.calls]
    step.calls += 1
    if step.slots is None:
        step.slots = layer.cache.slots(step.block_table, step.positions).flatten()
    layer.cache.write(key.transpose(1, 2).flatten(0, 1), value.transpose(1, 2).flatten(0, 1), step.slots)
    if step.seq_lens is not None:
        return layer(query.transpose(1, 2), step.seq_lens, step.block_table), None
    mask = _prompt_mask(step, query.shape[2])
    out = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=layer.scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


def _prompt_mask(step: Step, queries: int) -> Tensor | None:
    """None where attention is plainly causal. A layer may ask about only the last tokens."""
    length = step.positions.shape[1]
    if queries == length and not step.padded:
        return None
    keys = torch.arange(length, device=step.positions.device)
    distance = keys[-queries:, None] - keys
    # Padding sees itself, as a row that sees nothing would become NaN.
    return (distance == 0) | ((distance > 0) & (step.positions[:, None, None, :] >= 0))


AttentionInterface.register(_NAME, _attend)
