"""The definition of attention, in plain PyTorch. It runs on any device and never waits for one."""

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.attention_decode import AttentionDecode, CacheAttention
from infiniops.ops.attention_prefill import AttentionPrefill

_TOKENS_AT_ONCE = 256
"""This bounds the memory that a prompt's logits take."""


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor, lse: Tensor | None = None) -> None:
    ends = operands.seq_lens.long().clamp(0, operands.capacity)[:, None]
    key_positions = ends + torch.arange(-operands.reach, 0, device=out.device)
    query_positions = ends + torch.arange(-operands.tokens, 0, device=out.device)
    result, sums = _attend(operands, operands.queries, _table(operands), query_positions, key_positions)
    out.copy_(result.reshape(out.shape))
    if lse is not None:
        lse.copy_(sums.reshape(lse.shape))


def attention_prefill(call: Call, operands: AttentionPrefill, out: Tensor, lse: Tensor | None = None) -> None:
    """On a GPU the host cannot know a sequence's tokens, so each sequence computes every token and keeps its own."""
    starts, ends = operands.query_starts.long().clamp(0, len(out)), operands.seq_lens.long().clamp(0, operands.capacity)
    table, window = _table(operands), min(operands.window or operands.capacity, operands.capacity)
    lse = out.new_empty(out.shape[:2], dtype=torch.float32) if lse is None else lse
    out.zero_()
    lse.fill_(-torch.inf)
    for b in range(len(ends)):
        start, stop, end = starts[b], starts[b + 1], ends[b]
        first, last, keys = map(int, (start, stop, end)) if out.is_cpu else (0, len(out), operands.capacity)
        key_positions = end + torch.arange(-min(window + max(last - first - 1, 0), keys), 0, device=out.device)
        key_positions = key_positions.where(key_positions > end - (stop - start) - window, -1)
        for row in range(first, last, _TOKENS_AT_ONCE):
            rows = slice(row, min(row + _TOKENS_AT_ONCE, last))
            tokens = torch.arange(rows.start, rows.stop, device=out.device)
            positions = (end - stop + tokens)[None], key_positions[None]
            result, sums = _attend(operands, operands.query[None, rows], table[b, None], *positions)
            own = ((tokens >= start) & (tokens < stop))[:, None]
            out[rows], lse[rows] = result[0].where(own[..., None], out[rows]), sums[0].where(own, lse[rows])


def _attend(
    operands: CacheAttention, query: Tensor, table: Tensor, query_positions: Tensor, key_positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the float32 result and lse of a query [b, t, h, d]. A key at a negative position does not exist.

    The letters are b for a sequence, t for a query token, k for a key, h for a head and d for a column.
    """
    distance = query_positions[:, :, None, None] - key_positions[:, None, None, :]  # [b, t, 1, k]
    visible = (distance >= 0) & (key_positions[:, None, None, :] >= 0)
    if operands.window is not None:
        visible &= distance < operands.window

    grouped = query.float().unflatten(2, (operands.key_cache.shape[2], -1))  # h is KV head g's r-th head.
    keys = _read(operands.key_cache, operands.k_scale, table, key_positions)
    logits = operands.scale * _einsum("btgrd,bkgd->btgrk", grouped, keys).flatten(2, 3)
    if operands.softcap is not None:
        logits = operands.softcap * torch.tanh(logits / operands.softcap)
    if operands.alibi_slopes is not None:
        logits = logits - operands.alibi_slopes.float()[:, None] * distance
    sinks = logits.new_full((), -torch.inf) if operands.sinks is None else operands.sinks.float()
    logits = torch.cat([logits.where(visible, -torch.inf), sinks.expand(logits.shape[:3])[..., None]], dim=-1)

    weights = logits.softmax(dim=-1)[..., :-1].where(visible, 0).unflatten(2, grouped.shape[2:4])
    values = _read(operands.value_cache, operands.v_scale, table, key_positions)
    return operands.v_factor * _einsum("btgrk,bkgd->btgrd", weights, values).flatten(2, 3), logits.logsumexp(dim=-1)


def _table(operands: CacheAttention) -> Tensor:
    if operands.block_table is not None:
        return operands.block_table
    return torch.arange(len(operands.seq_lens), device=operands.seq_lens.device)[:, None]


def _read(cache: Tensor, scale: Tensor | None, table: Tensor, positions: Tensor) -> Tensor:
    """Float32 [B, keys, Hkv, D] at `positions` [B, keys], scaled, and with zeros at the negative ones."""
    (pages, page_size), clamped = cache.shape[:2], positions.clamp(min=0)
    place = (table.gather(1, clamped // page_size).clamp(0, pages - 1), clamped % page_size)
    rows = cache[place].float()
    if scale is not None:
        rows = rows * (scale[place] if scale.ndim == 3 else scale).float()[..., None]
    return rows.where(positions[:, :, None, None] >= 0, 0)


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
