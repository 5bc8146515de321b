"""Causal attention for a prefill, through PyTorch. Queries go in chunks, so memory is linear in the prompt's length."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from ...nn import DecodeAttention

_QUERY_CHUNK = 512
"""This bounds the memory of a mask, and of the attention logits where they have to be materialized."""
_CPU_KEY_BLOCK, _CPU_CHUNK = 512, 64
"""PyTorch's CPU kernel takes keys in blocks this large, and computes even the part of one that a causal mask hides."""


class PrefillAttention:
    """Serves all the layers of one prefill. `valid` is [B, T], and False for padding."""

    def __init__(self, valid: Tensor, padded: bool) -> None:
        self._valid, self._padded = valid, padded
        self._masks: dict[tuple[range, range, int | None], Tensor] = {}

    def __call__(self, layer: DecodeAttention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The inputs are [B, heads, T, D], and the result is [B, T, H, D]. Only the last tokens need have queries."""
        queries, length = query.shape[2], key.shape[2]
        window = layer.window if layer.window and layer.window < length else None
        plain = layer.softcap is None and layer.sinks is None
        is_causal = plain and queries == length and not self._padded and window is None
        if is_causal and query.is_cpu and _CPU_CHUNK < length <= _CPU_KEY_BLOCK:
            return self._by_growing_spans(query, key, value, layer.scale)
        if is_causal and _has_flash(query, key, value):
            out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
            return out.transpose(1, 2).contiguous()
        # PyTorch's fused kernels cannot combine a mask with GQA, so it would materialize all the logits instead.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        # Every chunk takes the same number of keys, because cuDNN builds a plan for each new shape.
        span, chunks = min(length, (window or length) + _QUERY_CHUNK), []
        for index, chunk in enumerate(query.split(_QUERY_CHUNK, dim=2)):
            first = length - queries + index * _QUERY_CHUNK
            rows = range(first, first + chunk.shape[2])
            start = max(rows.stop - span, 0)
            keys, values = key.narrow(2, start, span), value.narrow(2, start, span)
            mask = self._mask(rows, range(start, start + span), window, query.dtype)
            if plain:
                out = scaled_dot_product_attention(chunk, keys, values, mask, scale=layer.scale)
            else:
                out = _attend_by_logits(layer, chunk, keys, values, mask)
            chunks.append(out.transpose(1, 2))
        return torch.cat(chunks, dim=1) if len(chunks) > 1 else chunks[0].contiguous()

    def _by_growing_spans(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Give each chunk of queries only the keys up to its end."""
        chunks, everything = [], range(query.shape[2])
        mask = self._mask(everything, everything, None, query.dtype)
        for start in everything[::_CPU_CHUNK]:
            end = start + _CPU_CHUNK
            operands = query[:, :, start:end], key[:, :, :end], value[:, :, :end], mask[:, :, start:end, :end]
            chunks.append(scaled_dot_product_attention(*operands, scale=scale, enable_gqa=True).transpose(1, 2))
        return torch.cat(chunks, dim=1)

    def _mask(self, rows: range, columns: range, window: int | None, dtype: torch.dtype) -> Tensor:
        """The additive mask, [B, 1, rows, columns]. Padding sees itself, because a fully masked row becomes NaN."""
        if (mask := self._masks.get((rows, columns, window))) is not None:
            return mask
        queries, keys = (torch.arange(each.start, each.stop, device=self._valid.device) for each in (rows, columns))
        seen = (keys < queries[:, None]) & self._valid[:, None, columns.start : columns.stop]
        if window is not None:
            seen &= keys > queries[:, None] - window
        seen |= keys == queries[:, None]
        mask = torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)[:, None]
        if self._valid.shape[1] <= _QUERY_CHUNK:  # A longer prompt's masks would take quadratic memory.
            self._masks[rows, columns, window] = mask
        return mask


def _has_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Without FlashAttention, as for float32 on a GPU, PyTorch materializes all the logits of GQA."""
    if not query.is_cuda:
        return query.is_cpu
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, True, True))


def _attend_by_logits(layer: DecodeAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Materialize the logits to apply a soft cap or attention sinks, which PyTorch's attention lacks."""
    logits = (query.float() @ key.float().mT).mul_(query.shape[-1] ** -0.5 if layer.scale is None else layer.scale)
    if layer.softcap is not None:
        logits.div_(layer.softcap).tanh_().mul_(layer.softcap)
    total = logits.add_(mask).logsumexp(dim=-1, keepdim=True)
    if layer.sinks is not None:
        total = total.logaddexp(layer.sinks.float()[:, None, None])
    return logits.sub_(total).exp_().to(value.dtype) @ value
