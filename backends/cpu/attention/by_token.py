"""Attention for sequences with few new tokens: an online softmax over one vector of keys at a time.

The query heads of a GQA group share each key and value that is read. Only the slots that a token sees are read.
"""

from functools import reduce
from math import inf
from operator import add

from ..jit.floats import LOWEST, exp, tanh
from ..jit.instructions import float_function, multiply_add, transpose
from ..jit.kernel import Task
from ..jit.vectors import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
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
from .arguments import Arguments, CacheReader, Rows


def attend_by_token(task: Task, a: Arguments) -> None:
    """A unit of work is some heads of one token, which share a KV head."""
    batch, heads = a.lengths.shape[3], a.query.shape[2]
    for unit in task.share(a.few_tokens * batch * heads // a.unit_rows):
        token, sequence, first = (row := unit * a.unit_rows) // heads // batch, row // heads % batch, row % heads
        tokens = a.new_tokens(sequence)
        with when((token < tokens) & (tokens <= a.few_tokens)):
            end = maximum(a.length(sequence) - tokens + 1 + token, 0)
            _attend(task, a, sequence, a.start(sequence) + token, first, end)


def _attend(task: Task, a: Arguments, sequence: Value, token: Value, first: Value, end: Value) -> None:
    """Compute the heads from `first` on, of a token that sees the keys before `end`."""
    (heads, width), (kv_heads, value_dim), lanes = a.query.shape[2:], a.value_cache.shape[2:], target().lanes
    keys, queries, values, results = (Rows(task.buffer(), each) for each in (width, width, value_dim, value_dim))
    highest, totals, slopes = (task.buffer() for _ in range(3))
    key_scales, value_scales = stack_array(F32, lanes), stack_array(F32, lanes)
    for head in loop(0, a.unit_rows):
        a.query.read(queries[head], width, sequence, token, first + head, 0)
        results.clear(head)
        sink = a.sinks.number(first + head, absent=-inf)
        highest[head], slopes[head] = maximum(sink, LOWEST), a.slopes.number(first + head)
        totals[head] = exp(sink - highest[head])
    begin = maximum(end - a.window, 0)
    cache = CacheReader(a, sequence, first // (heads // kv_heads), begin)
    for start in loop(begin, end, lanes):
        count = minimum(end - start, lanes)
        for i in loop(0, count):
            key_scales[i], value_scales[i] = cache.read(keys[i], values[i])
        for i in loop(count, lanes):
            keys.clear(i)
            values.clear(i)
            key_scales[i] = value_scales[i] = 0
        distances = (end - 1 - start).to(F32) - lane_indices().to(F32)
        for head in loop(0, a.unit_rows):
            logits = Variable(_dot_each(keys, queries[head]) * (key_scales.load() * a.scale))
            with when(a.softcap > 0):
                logits.value = tanh(logits.value / a.softcap) * a.softcap
            seen = where(lane_indices() < count.to(I32), logits.value - distances * slopes[head], -inf)
            higher = maximum(seen.reduce(maximum), highest[head])
            weights, decay = exp(seen - higher), exp(highest[head] - higher)
            highest[head], totals[head] = higher, multiply_add(totals[head], decay, weights.sum())
            _add_weighted(results[head], decay, values, weights * value_scales.load())
    for head in loop(0, a.unit_rows):
        factor = where(end > 0, a.v_factor / totals[head], 0)
        for d in vectors_of(value_dim):
            results[head][d] = results[head].load(d) * factor
        a.out.write(results[head], value_dim, sequence, token, first + head, 0)
        with when(a.lse.given):
            a.lse.pointer(F32, sequence, token, first + head)[0] = highest[head] + float_function("log", totals[head])


def _dot_each(rows: Rows, other: Pointer) -> Value:
    """The dot products of the first rows with another, one in each lane."""
    sums = [Variable(zeros(F32)) for _ in range(target().lanes)]
    for d in vectors_of(rows.width):
        for index, each in enumerate(sums):
            each.value = multiply_add(rows[index].load(d), other.load(d), each.value)
    return reduce(add, transpose([each.value for each in sums]))


def _add_weighted(result: Pointer, decay: Value, rows: Rows, weights: Value) -> None:
    """Set `result` to itself times `decay`, plus each of the first rows times its lane of `weights`."""
    factors = [weights.lane(index) for index in range(weights.lanes)]
    for d in vectors_of(rows.width):
        total = result.load(d) * decay
        for index, factor in enumerate(factors):
            total = multiply_add(rows[index].load(d), factor, total)
        result[d] = total
