"""The two matrix products of attention by tiles, on the vector units or on AMX.

Queries, logits and results are held transposed, in panels: arrays `[column or key, row]` that are a few vectors wide.
Each row then has a lane to itself, so the softmax needs no sum or maximum across lanes.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product

from ..jit import amx
from ..jit.instructions import multiply_add, transpose, unzip
from ..jit.kernel import Task
from ..jit.vectors import F32, I16, I32, Operand, Pointer, Value, Variable, loop, target, vectors_of, zeros
from .arguments import Rows

KEYS = 128
"""The number of keys in a block."""
GAP = 16


class VectorProducts:
    """Float32 products. Each element of a key or a value is broadcast, so neither is ever transposed."""

    vectors, exp_degree = 3, 5
    """The width of a panel, and the degree of the polynomial that suits the weights' precision."""

    def __init__(self, task: Task, head_dim: Value, value_dim: Value) -> None:
        self.step = target().registers // 4
        """Keys are taken this many at a time."""
        self.panel = self.vectors * target().lanes
        self.query_words, self.result_columns = _round_up(head_dim, target().lanes), _round_up(value_dim, 16)
        self._keys, self._values = (Rows(task.buffer(), each, GAP) for each in (head_dim, self.result_columns))

    def configured(self) -> AbstractContextManager[None]:
        return nullcontext()

    def pack_query(self, row: Pointer) -> None:
        """Turn a row of floats into `query_words` operands, in place."""

    def staged(self, key: Value) -> tuple[Pointer, Pointer]:
        """Where the floats of the block's key, and of its value, are to be read to."""
        return self._keys[key], self._values[key]

    def pack_keys(self, first: Value) -> None:
        """Take in the step of keys and values that was just staged."""

    def store_weights(self, weights: Pointer, key: Value, pair: Sequence[Value]) -> None:
        """Store a vector of weights for an even key, and one for the next, in the place of logits that were read."""
        weights[key * self.panel], weights[(key + 1) * self.panel] = pair

    def logits(self, logits: Pointer, queries: Pointer, first: Value, end: Value) -> None:
        for key in loop(first, end, self.step):
            rows = [self._keys[key + index] for index in range(self.step)]
            self._multiply(logits + key * self.panel, rows, 1, queries, self.query_words, adds=False)

    def add_values(self, results: Pointer, weights: Pointer, first: Value, end: Value) -> None:
        for d in loop(0, self.result_columns, self.step):
            columns = [self._values[first] + d + index for index in range(self.step)]
            operands = columns, self._values.pitch, weights + first * self.panel, end - first
            self._multiply(results + d * self.panel, *operands, adds=True)

    def _multiply(self, c: Pointer, a: list[Pointer], stride: Operand, b: Pointer, depth: Value, adds: bool) -> None:
        """Multiply the rows `a`, whose elements are `stride` apart, by the panel `b`, with the sums in registers."""
        offsets = range(0, self.panel, target().lanes)
        sums = {
            (row, offset): Variable(c.load(row * self.panel + offset) if adds else zeros(F32))
            for row, offset in product(range(len(a)), offsets)
        }
        for even in loop(0, depth, 2):
            for k in (even, even + 1):
                vectors = {offset: b.load(k * self.panel + offset) for offset in offsets}
                for (row, offset), each in sums.items():
                    each.value = multiply_add(vectors[offset], a[row][k * stride], each.value)
        for (row, offset), each in sums.items():
            c[row * self.panel + offset] = each.value


class MatrixProducts(VectorProducts):
    """Products of bfloat16 on AMX, whose operands are words of two elements along the sum.

    bfloat16 holds an 8-bit cache's codes exactly, so only the weights are rounded.
    """

    vectors, exp_degree = 2, 3

    def __init__(self, task: Task, head_dim: Value, value_dim: Value) -> None:
        self.step = self.panel = 2 * amx.ROWS
        self._head_dim, self.query_words = head_dim, _round_up(head_dim, self.step) // 2
        self.result_columns = _round_up(value_dim, self.step)
        self._keys, self._values = (Rows(task.buffer(), each, GAP) for each in (head_dim, self.result_columns))
        self._key_words, self._value_words = task.buffer(), task.buffer()
        self._key_pitch, self._value_pitch = self.query_words | GAP, KEYS // 2 + GAP

    def configured(self) -> AbstractContextManager[None]:
        return amx.configured()

    def pack_query(self, row: Pointer) -> None:
        self._to_bfloat16(row, row)

    def staged(self, key: Value) -> tuple[Pointer, Pointer]:
        return super().staged(key & self.step - 1)

    def pack_keys(self, first: Value) -> None:
        for key in loop(0, self.step):
            self._to_bfloat16(self._key_words + (first + key) * self._key_pitch, self._keys[key])
        for d in vectors_of(self.result_columns):
            rows = [self._values[key].load(d).view(I32) for key in range(self.step)]
            for index, column in enumerate(transpose([*map(_join, rows[::2], rows[1::2])])):
                self._value_words[(d + index) * self._value_pitch + first // 2] = column

    def store_weights(self, weights: Pointer, key: Value, pair: Sequence[Value]) -> None:
        weights[key * (self.panel // 2)] = _join(*(each.view(I32) + 0x8000 for each in pair))

    def logits(self, logits: Pointer, queries: Pointer, first: Value, end: Value) -> None:
        for key in loop(first, end, self.step):
            operands = self._key_words + key * self._key_pitch, self._key_pitch, queries, self.query_words
            self._multiply_tiles(logits + key * self.panel, *operands, adds=False)

    def add_values(self, results: Pointer, weights: Pointer, first: Value, end: Value) -> None:
        for d in loop(0, self.result_columns, self.step):
            columns = self._value_words + d * self._value_pitch + first // 2
            operands = columns, self._value_pitch, weights + first // 2 * self.panel, (end - first) // 2
            self._multiply_tiles(results + d * self.panel, *operands, adds=True)

    def _to_bfloat16(self, words: Pointer, row: Pointer) -> None:
        for d in vectors_of(self._head_dim):
            words.view(I16)[d] = unzip(row.load(d))[1]
        for d in loop(_round_up(self._head_dim, target().lanes), 2 * self.query_words, target().lanes):
            words.view(I16)[d] = zeros(I16)

    def _multiply_tiles(self, c: Pointer, a: Pointer, pitch: Operand, b: Pointer, words: Value, adds: bool) -> None:
        """Tiles 0 to 3 hold the sums of 32 rows of `a`, in tiles 4 and 5, with the panel `b`, in 6 and 7."""
        places = [*product(range(2), range(2))]
        parts = [c + (row * self.panel + half) * amx.ROWS for row, half in places]
        for tile, part in enumerate(parts):
            if adds:
                amx.load(tile, part, self.panel)
            else:
                amx.clear(tile)
        for word in loop(0, words, amx.ROWS):
            for tile, (row, half) in enumerate(places):
                if half == 0:
                    amx.load(4 + row, a + word + pitch * (row * amx.ROWS), pitch)
                if row == 0:
                    amx.load(6 + half, b + word * self.panel + half * amx.ROWS, self.panel)
                amx.dot_bfloat16(tile, 4 + row, 6 + half)
        for tile, part in enumerate(parts):
            amx.store(tile, part, self.panel)


def _join(low: Value, high: Value) -> Value:
    """Make words of two bfloat16 from the upper halves of two vectors of floats' bits."""
    return low.shift_in_zeros(16) | high & ~0xFFFF


def _round_up(count: Value, multiple: int) -> Value:
    return count + multiple - 1 & -multiple
