"""The attention function that a model's layers call while we generate.

The model runs without a `transformers` cache or mask. Each forward pass brings a `Step` as a keyword argument, which
`transformers` hands down to every attention layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..nn import DecodeAttention, PagedKVCache

PAGE_SIZE = 16
_NAME = "infiniops"


@dataclass
class Step:
    layers: dict[Any, DecodeAttention]
    """By the model's attention module; filled during the first prefill, when the shapes show."""
    block_table: Tensor
    positions: Tensor
    """[B, T]; negative for padding."""
    seq_lens: Tensor | None = None
    """Set when decoding."""
    prompt_mask: Tensor | None = None
    """[B, 1, T, T] for a prompt with padding; otherwise attention is plainly causal."""
    slots: Tensor | None = None


@contextmanager
def our_attention(model: Any) -> Iterator[None]:
    """Route the model's attention here for a while, so that at other times it stays an ordinary model."""
    config = model.config.get_text_config(decoder=True)
    usual, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and returns [B, T, H, D]."""
    step: Step | None = options.get("infiniops_step")
    if step is None or mask is not None or key.shape != value.shape:
        raise NotImplementedError(f"hf.generate: the attention of {type(module).__name__} is not supported")
    if module not in step.layers:
        step.layers[module] = _make_layer(module, step, key, options)
    layer = step.layers[module]
    if step.slots is None:
        step.slots = layer.cache.slots(step.block_table, step.positions).flatten()
    layer.cache.write(key.transpose(1, 2).flatten(0, 1), value.transpose(1, 2).flatten(0, 1), step.slots)
    if step.seq_lens is not None:
        return layer(query.transpose(1, 2), step.seq_lens, step.block_table), None
    out = scaled_dot_product_attention(
        query, key, value, step.prompt_mask, is_causal=step.prompt_mask is None, scale=layer.scale, enable_gqa=True
    )
    return out.transpose(1, 2).contiguous(), None


def _make_layer(module: Any, step: Step, key: Tensor, options: dict[str, Any]) -> DecodeAttention:
    for name, feature in (("softcap", "a soft cap"), ("s_aux", "sinks"), ("position_bias", "a position bias")):
        if options.get(name) is not None:
            raise NotImplementedError(
                f"hf.generate: {type(module).__name__} has {feature}, which is not implemented yet"
            )
    _, kv_heads, _, head_dim = key.shape
    cache = PagedKVCache(step.block_table.numel(), PAGE_SIZE, kv_heads, head_dim, device=key.device, dtype=key.dtype)
    return DecodeAttention(cache, scale=options.get("scaling"))


AttentionInterface.register(_NAME, _attend)
