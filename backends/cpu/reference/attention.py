"""The definition of decode attention, in plain PyTorch. It runs on any device and never waits for one."""

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.attention_decode import AttentionDecode


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor, lse: Tensor | None = None) -> None:
    """The letters are b for a sequence, t for a query token, k for a key, h for a head and d for a column."""
    batch, (heads, kv_heads, head_dim), device = len(out), call.problem, out.device
    ends = operands.seq_lens.long().clamp(0, operands.capacity)[:, None]
    key_positions = ends + torch.arange(-operands.reach, 0, device=device)
    query_positions = ends + torch.arange(-operands.tokens, 0, device=device)
    distance = query_positions[:, :, None, None] - key_positions[:, None, None, :]  # [b, t, 1, k]
    visible = (distance >= 0) & (key_positions[:, None, None, :] >= 0)
    if operands.window is not None:
        visible &= distance < operands.window

    query = operands.query.float().reshape(batch, operands.tokens, kv_heads, -1, head_dim)
    keys = _read(operands, operands.key_cache, operands.k_scale, key_positions)
    logits = operands.scale * _einsum("btgrd,bkgd->btgrk", query, keys).flatten(2, 3)  # h is KV head g's r-th head.
    if operands.softcap is not None:
        logits = operands.softcap * torch.tanh(logits / operands.softcap)
    if operands.alibi_slopes is not None:
        logits = logits - operands.alibi_slopes.float()[:, None] * distance
    sinks = logits.new_full((heads,), -torch.inf) if operands.sinks is None else operands.sinks.float()
    logits = torch.cat([logits.where(visible, -torch.inf), sinks.expand(logits.shape[:3])[..., None]], dim=-1)

    weights = logits.softmax(dim=-1)[..., :-1].where(visible, 0).unflatten(2, query.shape[2:4])
    values = _read(operands, operands.value_cache, operands.v_scale, key_positions)
    out.copy_(operands.v_factor * _einsum("btgrk,bkgd->btgrd", weights, values).reshape(out.shape))
    if lse is not None:
        lse.copy_(logits.logsumexp(dim=-1).reshape(lse.shape))


def _read(operands: AttentionDecode, cache: Tensor, scale: Tensor | None, positions: Tensor) -> Tensor:
    """Float32 [B, keys, Hkv, D] at `positions` [B, keys], scaled, and with zeros before a sequence's start."""
    pages, page_size = cache.shape[:2]
    table, clamped = operands.block_table, positions.clamp(min=0)
    table = torch.arange(len(positions), device=cache.device)[:, None] if table is None else table
    place = (table.gather(1, clamped // page_size).clamp(0, pages - 1), clamped % page_size)
    rows = cache[place].float()
    if scale is not None:
        rows = rows * (scale[place] if scale.ndim == 3 else scale).float()[..., None]
    return rows.where(positions[:, :, None, None] >= 0, 0)


def _einsum(equation: str, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
