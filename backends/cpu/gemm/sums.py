"""The GEMM's inner loops, one for each method of a `Tiling`. All prefetch the next tile's codes as they go."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

from ..jit import amx
from ..jit.instructions import dot, dot_of_small_bytes, multiply_add, prefetch
from ..jit.vectors import (
    F32,
    I8,
    I32,
    Operand,
    Pointer,
    Value,
    Variable,
    as_value,
    constant,
    loop,
    minimum,
    stack_array,
    target,
    when,
    zeros,
)
from .panel_layout import PANEL
from .readers import Reader
from .tiling import Tiling

_CACHE_LINE = 64
_CHAINS = 4
"""A tile keeps at least this many sums, so that no dot instruction waits for the one before."""
_STAGED_STEP = 4
"""How many operands of each token one turn of the staged loop takes."""

Registers = dict[tuple[int, int], Variable]
"""A sum for each of a tile's packed rows and vectors."""


class Grid(NamedTuple):
    """The zero points and the scales that a vector of outputs has for one chunk."""

    zero: Operand
    scale: Operand


class Sums:
    """The float32 `totals` [token, output] of a block of tokens, which start at zero and grow a chunk at a time."""

    def __init__(self, tiling: Tiling, weight: Reader, totals: Pointer, tokens: Value, ahead: Pointer) -> None:
        self._tiling, self._format, self._weight = tiling, tiling.format, weight
        self._totals, self._tokens, self._ahead = totals, tokens, Variable(ahead.address)
        self._width, self._tiles = tiling.vectors * target().lanes, (tokens + tiling.tokens - 1) // tiling.tokens
        self._centers = tiling.format.operand == F32 or tiling.method == "matrix"
        """Whether the zero point comes off each weight. Off a float sum it would cancel digits."""
        for token in loop(0, self._tiles * tiling.tokens):
            totals[token * self._width] = constant(0, F32, self._width)

    def add_chunk(self, first: Value, count: Value, grids: list[Grid], packed: Pointer) -> None:
        """Multiply `count` words of each output, from the `first` on, by the block's `packed` tokens."""
        raise NotImplementedError

    def _decoded(self, index: int, word: Value, grid: Grid) -> Iterator[Value]:
        """The operands in one step's words, for one of the vectors."""
        for words in self._weight.load(index, word):
            for operand in self._format.decode(words):
                if self._centers and operand.element == I8:
                    yield operand - ((zeros(I32) + grid.zero) * 0x01010101).view(I8)
                else:
                    yield (operand - grid.zero).to(F32) if self._centers else operand

    def _stage(self, first: Value, count: Value, grids: list[Grid]) -> Pointer:
        """Decode a chunk into an array [operand, output]."""
        staged = stack_array(I32, self._tiling.operand_words * self._width)
        for index, grid in enumerate(grids):
            for word in loop(0, count, self._weight.step):
                column = staged + word * self._format.operands_per_word * self._width + index * target().lanes
                for row, operand in enumerate(self._decoded(index, first + word, grid)):
                    column[row * self._width] = operand
        return staged

    def _new_registers(self) -> Registers:
        zero, tiling = zeros(F32 if self._format.operand == F32 else I32), self._tiling
        return {place: Variable(zero) for place in product(range(tiling.tokens * tiling.planes), range(tiling.vectors))}

    def _accumulate(self, sums: Registers, weights: Sequence[Sequence[Value]], operands: Pointer) -> None:
        """Multiply `weights` [operand, vector] by each packed row. More than one operand is for AVX2's bytes."""
        for row in range(self._tiling.tokens * self._tiling.planes):
            words = (operands[row * self._tiling.row_words + index] for index in range(len(weights)))
            x = [word.broadcast(target().lanes).view(self._format.operand) for word in words]
            for index, column in enumerate(zip(*weights, strict=True)):
                own, pairs = sums[row, index], list(zip(column, x, strict=True))
                own.value = dot(own.value, *pairs[0]) if len(pairs) == 1 else dot_of_small_bytes(own.value, pairs)

    def _add(self, planes: list[Value], token: Operand, index: int, grid: Grid, packed: Pointer) -> None:
        """Take the zero point off a token's sums for a chunk, join its planes, scale, and add to its total."""
        tiling, total = self._tiling, self._totals + token * self._width + index * target().lanes
        ends = packed + token * tiling.token_words + tiling.operand_words
        if not self._centers:
            planes = [each - ends[plane * tiling.row_words + 1] * grid.zero for plane, each in enumerate(planes)]
        joined = reduce(lambda high, low: multiply_add(high, 256, low), (each.to(F32) for each in reversed(planes)))
        total[0] = multiply_add(joined, ends.view(F32)[0] * grid.scale, total.load())

    def _spread(self, lines: int) -> Value:
        """The distance between prefetches if each tile of tokens makes this many for a chunk."""
        size = self._width * self._tiling.chunk * self._format.code_bits // 8
        return minimum(as_value(size // lines) // self._tiles + 1, _CACHE_LINE)

    def _prefetch(self, lines: int, distance: Value) -> None:
        for _ in range(lines):
            prefetch(Pointer.at(self._ahead.value, I8))
            self._ahead.value += distance


class Direct(Sums):
    def add_chunk(self, first: Value, count: Value, grids: list[Grid], packed: Pointer) -> None:
        tiling, per_word, chains = self._tiling, self._format.operands_per_word, [self._new_registers()]
        chains += [self._new_registers() for _ in range((_CHAINS - 1) // len(chains[0]))]
        together = 4 if self._format.operand == I8 and not target().has_byte_dot else 1
        for word in loop(0, count, self._weight.step):
            vectors = (self._decoded(index, first + word, grid) for index, grid in enumerate(grids))
            weights = list(zip(*vectors, strict=True))
            for turn, operand in enumerate(range(0, len(weights), together)):
                if operand % (2 * per_word) == 0:
                    self._prefetch_two_words()
                operands = packed + word * per_word + operand
                self._accumulate(chains[turn % len(chains)], weights[operand : operand + together], operands)
        for token, (index, grid) in product(range(tiling.tokens), enumerate(grids)):
            rows = range(token * tiling.planes, (token + 1) * tiling.planes)
            planes = [reduce(add, (each[row, index].value for each in chains)) for row in rows]
            self._add(planes, token, index, grid, packed)

    def _prefetch_two_words(self) -> None:
        """The next tile's halves are read side by side, since one core gets more bandwidth from two streams."""
        outputs = max(self._width, PANEL)
        for _ in range(outputs // PANEL):  # A word of each of a panel's outputs is one cache line.
            for half in range(2):
                prefetch(Pointer.at(self._ahead.value, I8) + self._weight.row_bytes * (half * outputs // 2), level=1)
            self._ahead.value += _CACHE_LINE


class Staged(Sums):
    def add_chunk(self, first: Value, count: Value, grids: list[Grid], packed: Pointer) -> None:
        tiling, staged, distance = (
            self._tiling,
            self._stage(first, count, grids),
            self._spread(self._tiling.operand_words),
        )
        for token in loop(0, self._tokens, tiling.tokens):
            sums, operands = self._new_registers(), packed + token * tiling.token_words
            for step in loop(0, count * self._format.operands_per_word, _STAGED_STEP):
                for operand in (step + each for each in range(_STAGED_STEP)):
                    self._prefetch(1, distance)
                    columns = range(0, self._width, target().lanes)
                    row = staged + operand * self._width
                    weights = tuple(row.load(column).view(self._format.operand) for column in columns)
                    self._accumulate(sums, [weights], operands + operand)
            for (offset, index), exact in sums.items():
                self._add([exact.value], token + offset, index, grids[index], packed)


class Matrix(Sums):
    """AMX's tiles 0 to 3 hold the sums of 32 packed rows, in tiles 4 and 5, with two vectors' weights, in 6 and 7.

    While the matrix unit works on some tokens, the vector units add up the results of those before, a few at each step.
    """

    def add_chunk(self, first: Value, count: Value, grids: list[Grid], packed: Pointer) -> None:
        tiling, width, staged = self._tiling, self._width, self._stage(first, count, grids)
        size, lanes, operands = 2 * amx.ROWS * width, target().lanes, count * self._format.operands_per_word
        results, distance = stack_array(I32, 2 * size), self._spread(2 * tiling.tokens)
        steps = width // (2 * lanes) * (tiling.operand_words // amx.ROWS)
        for turn in loop(0, self._tiles + 1):
            token, step = turn * tiling.tokens, Variable(0)
            current, previous = results + (turn & 1) * size, results + (~turn & 1) * size
            for column in loop(0, width, 2 * lanes):
                for operand in loop(0, tiling.operand_words, amx.ROWS):
                    with when((turn < self._tiles) & (operand < operands)):
                        rows = packed + token * tiling.token_words + operand
                        self._step(rows, staged + operand * width + column, operand.equals(0))
                    for i in loop(step.value * tiling.tokens // steps, (step.value + 1) * tiling.tokens // steps):
                        for word in range(0, tiling.token_words, _CACHE_LINE // 4):
                            prefetch(packed + (token + tiling.tokens + i) * tiling.token_words + word, level=1)
                        with when(turn > 0):
                            self._prefetch(2, distance)
                            self._add_token(
                                previous + i * tiling.planes * width, token - tiling.tokens + i, grids, packed
                            )
                    step.value += 1
                with when(turn < self._tiles):
                    for sums, (row, vector) in enumerate(product(range(2), range(2))):
                        amx.store(sums, current + row * amx.ROWS * width + column + vector * lanes, width)

    def _step(self, rows: Pointer, weights: Pointer, is_first: Value) -> None:
        """Tile registers are not renamed, so each is loaded as late as it can be."""
        with when(is_first):
            for sums in range(4):
                amx.clear(sums)
        for sums, (row, vector) in enumerate(product(range(2), range(2))):
            if vector == 0:
                amx.load(4 + row, rows + row * amx.ROWS * self._tiling.row_words, self._tiling.row_words)
            if row == 0:
                amx.load(6 + vector, weights + vector * target().lanes, self._width)
            amx.dot(sums, 4 + row, 6 + vector)

    def _add_token(self, results: Pointer, token: Value, grids: list[Grid], packed: Pointer) -> None:
        for index, grid in enumerate(grids):
            planes = [results.load(row * self._width + index * target().lanes) for row in range(self._tiling.planes)]
            self._add(planes, token, index, grid, packed)


METHODS = {"direct": Direct, "staged": Staged, "matrix": Matrix}
