"""Paged decode attention with an online softmax, over one vector of keys at a time.

The query heads of a GQA group share each key and value that is read. Only the slots that a token sees are read.
"""

from functools import reduce
from math import inf
from operator import add

import torch
from torch import Tensor

from infiniops.backend import Call, Plan
from infiniops.ops.attention_decode import AttentionDecode

from .jit.floats import exp, tanh
from .jit.instructions import float_function, multiply_add, transpose
from .jit.kernel import Kernel, Task, target_of
from .jit.vectors import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    clamp,
    lane_indices,
    loop,
    maximum,
    minimum,
    stack_array,
    target,
    vectors_of,
    when,
    where,
    zeros,
)
from .jit.views import View

_LOWEST = torch.finfo(torch.float32).min


def attention_decode(plan: Plan, call: Call, operands: AttentionDecode, out: Tensor, lse: Tensor | None = None) -> None:
    queries, (heads, kv_heads, width) = operands.queries, call.problem
    (batch, tokens), ratio = queries.shape[:2], heads // kv_heads
    # The heads of a group share each row that is read, unless that would leave threads idle.
    together = ratio if batch * tokens * kv_heads >= torch.get_num_threads() else 1
    _attend(
        *(plan, call, queries, operands.key_cache, operands.value_cache, operands.seq_lens, operands.block_table),
        *(
            operands.k_scale,
            operands.v_scale,
            operands.sinks,
            operands.alibi_slopes,
            out.view(*queries.shape[:3], operands.value_dim),
        ),
        None if lse is None else lse.view(queries.shape[:3]),
        *(together, operands.capacity, min(operands.window or 2**62, 2**62)),
        *map(float, (operands.scale, operands.softcap or 0, operands.v_factor)),
        units=batch * tokens * heads // together,
        work=queries.numel() * operands.reach,
        buffer=max(together, target_of(call).lanes) * (max(width, operands.value_dim) + 16),
    )


@Kernel
def _attend(
    task: Task,
    query: View,
    key_cache: View,
    value_cache: View,
    lengths: View,
    table: View,
    k_scale: View,
    v_scale: View,
    sinks: View,
    slopes: View,
    out: View,
    lse: View,
    together: Value,
    capacity: Value,
    window: Value,
    scale: Value,
    softcap: Value,
    v_factor: Value,
) -> None:
    """A unit of work is `together` heads of one token, which share a KV head."""
    (batch, tokens, heads, width), (pages, page_size, kv_heads, _) = query.shape, key_cache.shape
    lanes, value_dim = target().lanes, value_cache.shape[3]
    keys, queries, values, results = (_Rows(task.buffer(), each) for each in (width, width, value_dim, value_dim))
    highest, totals, head_slopes = (task.buffer() for _ in range(3))
    key_scales, value_scales = stack_array(F32, lanes), stack_array(F32, lanes)
    for unit in task.share(batch * tokens * heads // together):
        sequence, token, first = (row := unit * together) // heads // tokens, row // heads % tokens, row % heads
        kv_head = first // (heads // kv_heads)
        end = maximum(clamp(lengths.integer(sequence), 0, capacity) - tokens + 1 + token, 0)
        for head in loop(0, together):
            query.read(queries[head], width, sequence, token, first + head, 0)
            results.clear(head)
            sink = sinks.number(first + head, absent=-inf)
            highest[head], head_slopes[head] = maximum(sink, _LOWEST), slopes.number(first + head)
            totals[head] = exp(sink - highest[head])
        begin = maximum(end - window, 0)
        column, offset = Variable(begin // maximum(page_size, 1)), Variable(begin % maximum(page_size, 1))
        for start in loop(begin, end, lanes):
            count = minimum(end - start, lanes)
            for i in loop(0, count):
                place = (
                    clamp(table.integer(sequence, column.value, absent=sequence), 0, pages - 1),
                    offset.value,
                    kv_head,
                )
                key_cache.read(keys[i], width, *place, 0)
                value_cache.read(values[i], value_dim, *place, 0)
                key_scales[i], value_scales[i] = (each.number(*place, absent=1.0) for each in (k_scale, v_scale))
                offset.value += 1
                with when(offset.value.equals(page_size)):
                    column.value, offset.value = column.value + 1, offset.value * 0
            for i in loop(count, lanes):
                keys.clear(i)
                values.clear(i)
                key_scales[i] = value_scales[i] = 0
            distances = (end - 1 - start).to(F32) - lane_indices().to(F32)
            for head in loop(0, together):
                logits = Variable(keys.dot_each(queries[head]) * (key_scales.load() * scale))
                with when(softcap > 0):
                    logits.value = tanh(logits.value / softcap) * softcap
                seen = where(lane_indices() < count.to(I32), logits.value - distances * head_slopes[head], -inf)
                higher = maximum(seen.reduce(maximum), highest[head])
                weights, decay = exp(seen - higher), exp(highest[head] - higher)
                highest[head], totals[head] = higher, multiply_add(totals[head], decay, weights.sum())
                values.add_weighted(results[head], decay, weights * value_scales.load())
        for head in loop(0, together):
            factor = where(end > 0, v_factor / totals[head], 0)
            for d in vectors_of(value_dim):
                results[head][d] = results[head].load(d) * factor
            out.write(results[head], value_dim, sequence, token, first + head, 0)
            with when(lse.given):
                lse.pointer(F32, sequence, token, first + head)[0] = highest[head] + float_function("log", totals[head])


class _Rows:
    """Rows of floats in a task's buffer, each padded with zeros to whole vectors."""

    def __init__(self, buffer: Pointer, width: Value) -> None:
        self._buffer, self._pitch = buffer, width + target().lanes - 1 & -target().lanes

    def __getitem__(self, index: Value | int) -> Pointer:
        return self._buffer + self._pitch * index

    def clear(self, index: Value) -> None:
        for d in vectors_of(self._pitch):
            self[index][d] = zeros(F32)

    def dot_each(self, other: Pointer) -> Value:
        """The dot products of the first rows with another, one in each lane."""
        sums = [Variable(zeros(F32)) for _ in range(target().lanes)]
        for d in vectors_of(self._pitch):
            for index, each in enumerate(sums):
                each.value = multiply_add(self[index].load(d), other.load(d), each.value)
        return reduce(add, transpose([each.value for each in sums]))

    def add_weighted(self, result: Pointer, decay: Value, weights: Value) -> None:
        """Set `result` to itself times `decay`, plus each of the first rows times its lane of `weights`."""
        factors = [weights.lane(index) for index in range(weights.lanes)]
        for d in vectors_of(self._pitch):
            total = result.load(d) * decay
            for index, factor in enumerate(factors):
                total = multiply_add(self[index].load(d), factor, total)
            result[d] = total
