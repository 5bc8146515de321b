"""Paged decode attention in three passes over a token's keys: QK^T, softmax, then PV.

The query heads of a GQA group share each key and value that is read. Only the slots that a token sees are read, and the
front end has already checked every index.
"""

from functools import cache
from operator import mul
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from infiniops.backend import Call
from infiniops.ops.attention_decode import AttentionDecode

from .jit import BITS, Floats, dense, float32_result, serial, threaded

Indices = NDArray[np.int64]
Memory = NDArray[Any]
"""A flat array from a view's first element to its last, so that one kernel serves any strides."""
Strides = tuple[int, ...]
Slots = tuple[Indices, int, int, int, int]
"""The slots that a task reads: its sequence's pages, the start and end positions, the page size and the KV head."""
Rows = tuple[Floats, Indices]
"""A flat array, and the offset of each contiguous row in it."""

_ABSENT = np.empty(0, np.float32)
_NO_SCALE = (np.ones(1, np.float32), (0, 0, 0))


def attention_decode(call: Call, operands: AttentionDecode, out: Tensor, lse: Tensor | None = None) -> None:
    keys, table, result = operands.key_cache, operands.block_table, float32_result(out)
    (heads, kv_heads, head_dim), batch, tokens = call.problem, out.shape[0], operands.tokens
    # The heads of a group share each row that is read, unless that would leave threads idle.
    task_heads = heads // kv_heads if batch * tokens * kv_heads >= torch.get_num_threads() else 1
    _attend(
        dense(operands.query).numpy(force=True).reshape(batch, tokens, heads, head_dim),
        *_strided(keys),
        *_strided(operands.value_cache),
        *_scale(operands.k_scale, keys),
        *_scale(operands.v_scale, keys),
        _lookup_table(keys.dtype),
        operands.seq_lens.long().contiguous(),
        np.arange(batch).reshape(batch, 1) if table is None else table.long().contiguous(),
        (keys.shape[1], heads // kv_heads, task_heads, min(operands.window or 2**62, 2**62)),
        (operands.scale, operands.softcap or 0.0, operands.v_factor),
        _ABSENT if operands.sinks is None else dense(operands.sinks),
        _ABSENT if operands.alibi_slopes is None else dense(operands.alibi_slopes),
        result.numpy(force=True).reshape(batch, tokens, heads, head_dim),
        _ABSENT if lse is None else lse.view(-1),
    )
    if result is not out:
        out.copy_(result)


def _strided(view: Tensor) -> tuple[Tensor, Strides]:
    strides = view.stride()
    span = view.numel() and 1 + sum(map(mul, view.shape, strides)) - sum(strides)
    memory = view.as_strided((span,), (1,))
    return memory if view.dtype == torch.float32 else memory.view(BITS[view.itemsize]), strides


def _scale(scale: Tensor | None, keys: Tensor) -> tuple[Tensor | Floats, Strides]:
    return _NO_SCALE if scale is None else _strided(scale.float().expand(keys.shape[:3]))


@cache
def _lookup_table(dtype: torch.dtype) -> Floats | None:
    """Build a lookup table from each bit pattern of `dtype` to its float32 value."""
    if dtype == torch.float32:
        return None
    return torch.arange(256**dtype.itemsize, device="cpu").to(BITS[dtype.itemsize]).view(dtype).float().numpy()


@threaded
def _attend(
    query: Floats,
    keys: Memory,
    key_strides: Strides,
    values: Memory,
    value_strides: Strides,
    k_scale: Floats,
    k_scale_strides: Strides,
    v_scale: Floats,
    v_scale_strides: Strides,
    lookup: Floats | None,
    lengths: Indices,
    table: Indices,
    sizes: tuple[int, int, int, int],
    factors: tuple[float, float, float],
    sinks: Floats,
    slopes: Floats,
    out: Floats,
    lse: Floats,
) -> None:
    """Each parallel task computes `task_heads` heads of one token, which share a KV head."""
    (page_size, ratio, task_heads, window), (scale, softcap, v_factor) = sizes, factors
    batch, tokens, heads, width = query.shape
    for task in prange(batch * tokens * heads // task_heads):
        row = np.int64(task) * task_heads
        sequence, token, first = row // heads // tokens, row // heads % tokens, row % heads
        end, last = max(lengths[sequence] - tokens + 1 + token, 0), first + task_heads
        slots = (table[sequence], max(end - window, 0), end, page_size, first // ratio)
        weights = _qk(query[sequence, token, first:last], _gather_rows(keys, key_strides, lookup, slots, width))
        key_scales = _gather_scales(k_scale, _slot_offsets(slots, k_scale_strides), scale)
        value_scales = _gather_scales(v_scale, _slot_offsets(slots, v_scale_strides), v_factor)
        for i in range(task_heads):
            slope, sink = slopes[first + i] if len(slopes) else 0, sinks[first + i] if len(sinks) else -np.inf
            log_sum = _softmax(weights[i], key_scales, softcap, slope, sink, value_scales)
            if len(lse):
                lse[row + i] = log_sum
        _pv(weights, _gather_rows(values, value_strides, lookup, slots, width), out[sequence, token, first:last])


@serial
def _slot_offsets(slots: Slots, strides: Strides) -> Indices:
    pages, start, end, page_size, kv_head = slots
    starts = np.empty(end - start, np.int64)
    for page in range(start // page_size, (end - 1) // page_size + 1 if end else 0):
        origin, base = page * page_size, pages[page] * strides[0] + kv_head * strides[2]
        for position in range(max(start, origin), min(end, origin + page_size)):
            starts[position - start] = base + (position - origin) * strides[1]
    return starts


@serial
def _gather_scales(scales: Floats, starts: Indices, factor: float) -> Floats:
    found = np.empty(len(starts), np.float32)
    for k in range(len(starts)):
        found[k] = scales[starts[k]] * factor
    return found


@serial
def _gather_rows(memory: Memory, strides: Strides, lookup: Floats | None, slots: Slots, width: int) -> Rows:
    """Gather the slots' rows as float32. Rows that are already contiguous float32 are read in place."""
    starts = _slot_offsets(slots, strides)
    if lookup is None and strides[3] == 1:
        return memory.view(np.float32), starts  # The view lets Numba compile this line for every dtype.
    rows = np.empty(len(starts) * width, np.float32)
    for k in range(len(starts)):
        start, starts[k] = starts[k], k * width
        for d in range(width):
            element = memory[np.uint64(start + d * strides[3])]  # An unsigned index skips the wraparound check.
            rows[np.uint64(k * width + d)] = element if lookup is None else lookup[element]
    return rows, starts


@serial
def _qk(queries: Floats, keys: Rows) -> Floats:
    memory, starts = keys
    scores = np.empty((len(queries), len(starts)), np.float32)
    for k in range(len(starts)):
        key = memory[starts[k] :]
        for head in range(len(queries)):
            dot = np.float32(0)
            for d in range(queries.shape[1]):
                dot += queries[head, d] * key[d]
            scores[head, k] = dot
    return scores


@serial
def _softmax(
    scores: Floats, key_scales: Floats, softcap: float, slope: float, sink: float, value_scales: Floats
) -> float:
    """Turn one head's scores into probabilities times the V scales, in place, and return the log-sum-exp."""
    highest = np.float32(sink)
    for k in range(len(scores)):
        logit = scores[k] * key_scales[k]
        scores[k] = (softcap * np.tanh(logit / softcap) if softcap else logit) - slope * (len(scores) - 1 - k)
        highest = max(highest, scores[k])
    if not len(scores):
        return sink
    total = np.exp(np.float32(sink) - highest)
    for k in range(len(scores)):
        scores[k] = np.exp(scores[k] - highest)
        total += scores[k]
    for k in range(len(scores)):
        scores[k] *= value_scales[k] / total
    return float(highest + np.log(total))


@serial
def _pv(weights: Floats, values: Rows, out: Floats) -> None:
    memory, starts = values
    out[:] = 0
    for k in range(len(starts)):
        value = memory[starts[k] :]
        for head in range(len(out)):
            weight = weights[head, k]
            for d in range(out.shape[1]):
                out[head, d] += weight * value[d]
