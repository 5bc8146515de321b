"""Flash attention for sequences with many new tokens.

A row is one head of one token, and a tile is some of a sequence's rows that share a KV head. It reads each block of the
keys that it sees once, and multiplies it by each of its panels of rows (products.py). Blocks begin at fixed positions,
so the size of a tile, which depends on the number of threads, does not change a result. Logits are in base 2.
"""

from math import e, inf, log2

from ..jit.floats import LOWEST, exp2, tanh
from ..jit.instructions import float_function, multiply_add, transpose
from ..jit.kernel import Task
from ..jit.vectors import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    constant,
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
from .products import KEYS, VectorProducts

MOST_ROWS = 576
"""The size of the largest tile, which is a multiple of every panel."""
_LOG2_E = log2(e)
_ROWS_AHEAD = 8
"""The rows of one head lie too far apart for the processor to prefetch them itself."""


def attend_by_tile(task: Task, a: Arguments, method: type[VectorProducts]) -> None:
    """Tasks take turns at the tiles, from a prompt's last, which has the most keys, to its first."""
    (heads, width), (kv_heads, value_dim) = a.query.shape[2:], a.value_cache.shape[2:]
    products, unit = method(task, width, value_dim), Variable(0)
    with products.configured():
        for sequence in loop(0, a.lengths.shape[3]):
            tokens = a.new_tokens(sequence)
            rows = where(tokens > a.few_tokens, tokens * heads // kv_heads, 0)
            tiles = (rows + a.unit_rows - 1) // a.unit_rows
            for index in loop(0, tiles * kv_heads):
                with when(task.takes(unit.value)):
                    first = (tiles - 1 - index // kv_heads) * a.unit_rows
                    count = minimum(rows - first, a.unit_rows)
                    _Tile(task, a, products, sequence, index % kv_heads, first, count).run()
                unit.value += 1
    with when(a.starts.given):
        _fill_padding(task, a)


def _fill_padding(task: Task, a: Arguments) -> None:
    (_, tokens, heads, width), blank = a.out.shape, task.buffer()
    Rows(blank, width).clear(0)
    for token in task.share(tokens):
        with when((token < a.start(0)) | (token >= a.start(a.lengths.shape[3]))):
            for head in loop(0, heads):
                a.out.write(blank, width, token, head, 0)
                with when(a.lse.given):
                    a.lse.pointer(F32, token, head)[0] = -inf


class _Tile:
    def __init__(
        self,
        task: Task,
        a: Arguments,
        products: VectorProducts,
        sequence: Value,
        kv_head: Value,
        first: Value,
        rows: Value,
    ) -> None:
        """The tile has this many `rows`, from the `first` of those that its sequence has for its KV head."""
        self._a, self._products, self._sequence, self._kv_head = a, products, sequence, kv_head
        self._first, self._rows, self._ratio = first, rows, a.query.shape[2] // a.key_cache.shape[2]
        self._start, self._cached = a.start(sequence), a.length(sequence) - a.new_tokens(sequence)
        self._queries, self._results = task.buffer(), task.buffer()
        self._staged = Rows(task.buffer(), maximum(a.query.shape[3], products.result_columns), target().lanes)
        self._highest, self._totals, self._slopes, self._tokens = (stack_array(F32, MOST_ROWS) for _ in range(4))
        self._logits, self._vectors = stack_array(F32, KEYS * products.panel), range(0, products.panel, target().lanes)
        self._key_scales, self._value_scales, self._ones = (stack_array(F32, KEYS) for _ in range(3))

    def run(self) -> None:
        products, (begin, end) = self._products, self._keys_seen(self._rows * 0, self._rows)
        self._ones[0] = constant(1, F32, KEYS)
        self._load_queries()
        cache = CacheReader(self._a, self._sequence, self._kv_head, begin)
        for block in loop(begin & -KEYS, end, KEYS):
            self._load_keys(cache, begin - block, end - block)
            for row in loop(0, self._rows, products.panel):
                own_begin, own_end = self._keys_seen(row, minimum(row + products.panel, self._rows))
                first, last = self._steps_over(own_begin - block, own_end - block)
                with when(first < last):
                    products.logits(self._logits, self._queries + row * products.query_words, first, last)
                    self._softmax(row, block, first, last)
                    products.add_values(self._results + row * products.result_columns, self._logits, first, last)
        self._store_results()

    def _token_and_head(self, row: Value) -> tuple[Value, Value]:
        """The rows that fill up the last panel repeat the last one."""
        index = self._first + minimum(row, self._rows - 1)
        return index // self._ratio, self._kv_head * self._ratio + index % self._ratio

    def _position(self, row: Value) -> Value:
        return self._cached + self._token_and_head(row)[0]

    def _keys_seen(self, first_row: Value, end_row: Value) -> tuple[Value, Value]:
        return maximum(self._position(first_row) + 1 - self._a.window, 0), self._position(end_row - 1) + 1

    def _steps_over(self, begin: Value, end: Value) -> tuple[Value, Value]:
        """Widen a range of a block's keys to whole steps, and cut it to the block."""
        step = self._products.step
        return maximum(begin, 0) & -step, minimum(end + step - 1 & -step, KEYS)

    def _load_queries(self) -> None:
        a, products, lanes, panel = self._a, self._products, target().lanes, self._products.panel
        ahead = (self._ratio + _ROWS_AHEAD - 1) // self._ratio
        for row in vectors_of((self._rows + panel - 1) // panel * panel):
            for lane in loop(0, lanes):
                token, head = self._token_and_head(row + lane)
                a.query.read(self._staged[lane], a.query.shape[3], self._sequence, self._start + token, head, 0)
                a.query.prefetch(self._sequence, self._start + token + ahead, head)
                products.pack_query(self._staged[lane])
                self._tokens.view(I32)[row + lane], self._slopes[row + lane] = token.to(I32), a.slopes.number(head)
            queries = self._in_panels(self._queries, row, products.query_words)
            for d in vectors_of(products.query_words):
                for index, column in enumerate(transpose([self._staged[lane].load(d) for lane in range(lanes)])):
                    queries[(d + index) * panel] = column
            results = self._in_panels(self._results, row, products.result_columns)
            for d in loop(0, products.result_columns):
                results[d * panel] = zeros(F32)
            self._highest[row], self._totals[row] = constant(LOWEST, F32, lanes), zeros(F32)

    def _in_panels(self, panels: Pointer, row: Value, columns: Value) -> Pointer:
        """The place of a row's first column."""
        within = row % self._products.panel
        return panels + (row - within) * columns + within

    def _load_keys(self, cache: CacheReader, begin: Value, end: Value) -> None:
        """Read a block's keys from `begin` to `end`. The rest of their steps is zeros, as those slots may hold NaN."""
        a, products = self._a, self._products
        for first in loop(*self._steps_over(begin, end), products.step):
            for key in loop(first, first + products.step):
                staged, seen = products.staged(key), (key >= begin) & (key < end)
                with when(seen):
                    key_scale, value_scale = cache.read(*staged)
                    self._key_scales[key], self._value_scales[key] = key_scale * a.scale * _LOG2_E, value_scale
                with when(~seen):
                    Rows(staged[0], a.key_cache.shape[3]).clear(0)
                    Rows(staged[1], a.value_cache.shape[3]).clear(0)
                    self._key_scales[key] = self._value_scales[key] = 0
            products.pack_keys(first)

    def _softmax(self, row: Value, block: Value, first: Value, last: Value) -> None:
        """Turn a panel's logits for the block's keys from `first` to `last` into weights, and decay its results."""
        a, products, panel, logits = self._a, self._products, self._products.panel, self._logits
        oldest, newest = self._position(row), self._position(row + panel - 1)
        masked = (block + last - 1 > oldest) | (newest - block - first >= a.window)
        adjusted = masked | a.slopes.given | (a.softcap > 0)
        with when(adjusted):
            self._adjust(row, block, first, last)
        scales = Pointer.at(where(adjusted, self._ones.address, self._key_scales.address), F32)

        # Even and odd keys have a maximum each, so that fewer comparisons wait for the one before.
        maxima = [[Variable(self._highest.load(row + each)) for each in self._vectors] for _ in range(2)]
        for even in loop(first, last, 2):
            for key, chain in zip((even, even + 1), maxima, strict=True):
                for offset, each in zip(self._vectors, chain, strict=True):
                    each.value = maximum(each.value, logits.load(key * panel + offset) * scales[key])
        highest = [maximum(even.value, odd.value) for even, odd in zip(*maxima, strict=True)]
        sums = [Variable(zeros(F32)) for _ in self._vectors]
        for even in loop(first, last, 2):
            for offset, top, total in zip(self._vectors, highest, sums, strict=True):
                keys = even, even + 1
                pair = [
                    exp2(logits.load(key * panel + offset) * scales[key] - top, products.exp_degree) for key in keys
                ]
                total.value += pair[0] + pair[1]
                scaled = [each * self._value_scales[key] for each, key in zip(pair, keys, strict=True)]
                products.store_weights(logits + offset, even, scaled)

        for offset, top, total in zip(self._vectors, highest, sums, strict=True):
            decay, results = exp2(self._highest.load(row + offset) - top), self._results + row * products.result_columns
            self._highest[row + offset] = top
            self._totals[row + offset] = multiply_add(self._totals.load(row + offset), decay, total.value)
            with when(decay.reduce(minimum) < 1):
                for d in loop(offset, products.result_columns * panel, panel):
                    results[d] = results.load(d) * decay

    def _adjust(self, row: Value, block: Value, first: Value, last: Value) -> None:
        """Scale, cap, bias and mask a panel's logits in place."""
        a, cap = self._a, self._a.softcap * _LOG2_E
        window = minimum(a.window, 2**31 - 1).to(I32)
        for key in loop(first, last):
            for offset in self._vectors:
                place = self._logits + key * self._products.panel + offset
                logits = Variable(place.load() * self._key_scales[key])
                with when(cap > 0):
                    logits.value = tanh(logits.value / cap) * cap
                distances = self._tokens.view(I32).load(row + offset) + (self._cached - block - key).to(I32)
                biased = logits.value - distances.to(F32) * (self._slopes.load(row + offset) * _LOG2_E)
                place[0] = where((distances >= 0) & (distances < window), biased, -inf)

    def _store_results(self) -> None:
        a, lanes, panel, sinks = self._a, target().lanes, self._products.panel, stack_array(F32, target().lanes)
        for row in vectors_of(self._rows):
            for lane in loop(0, lanes):
                token, head = self._token_and_head(row + lane)
                sinks[lane] = a.sinks.number(head, absent=-inf) * _LOG2_E
                a.out.prefetch(self._sequence, self._start + token, head)
            highest = maximum(self._highest.load(row), sinks.load())
            decay = exp2(self._highest.load(row) - highest)
            totals = multiply_add(self._totals.load(row), decay, exp2(sinks.load() - highest))
            factors = where(totals.equals(0), 0, decay * a.v_factor / totals)
            results = self._in_panels(self._results, row, self._products.result_columns)
            for d in vectors_of(a.out.shape[3]):
                columns = [results.load((d + index) * panel) * factors for index in range(lanes)]
                for index, each in enumerate(transpose(columns)):
                    self._staged[index][d] = each
            for lane in loop(0, minimum(self._rows - row, lanes)):
                token, head = self._token_and_head(row + lane)
                place = self._sequence, self._start + token, head
                a.out.write(self._staged[lane], a.out.shape[3], *place, 0)
                with when(a.lse.given):
                    a.lse.pointer(F32, *place)[0] = highest.lane(lane) / _LOG2_E + float_function(
                        "log", totals.lane(lane)
                    )
