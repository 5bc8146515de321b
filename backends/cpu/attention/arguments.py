"""The arguments of the attention kernels, and how both find a sequence's tokens and read its keys."""

from typing import NamedTuple

from ..jit.vectors import (
    F32,
    Operand,
    Pointer,
    Value,
    Variable,
    clamp,
    maximum,
    minimum,
    target,
    vectors_of,
    when,
    where,
    zeros,
)
from ..jit.views import View

_KEYS_AHEAD = 4


class Arguments(NamedTuple):
    """A prefill's query, result and lse have no dimension for the sequence, so they broadcast over that index."""

    query: View
    key_cache: View
    value_cache: View
    lengths: View
    starts: View
    table: View
    k_scale: View
    v_scale: View
    sinks: View
    slopes: View
    out: View
    lse: View
    few_tokens: Value
    """A sequence with up to this many new tokens goes a token at a time, and any other by tiles."""
    unit_rows: Value
    """The most rows in a unit of work. A row is one head of one token."""
    capacity: Value
    window: Value
    scale: Value
    softcap: Value
    v_factor: Value

    def start(self, sequence: Operand) -> Value:
        """The index in the query of a sequence's first new token."""
        return clamp(self.starts.integer(sequence), 0, self.query.shape[1])

    def new_tokens(self, sequence: Value) -> Value:
        return where(self.starts.given, self.start(sequence + 1) - self.start(sequence), self.query.shape[1])

    def length(self, sequence: Value) -> Value:
        return clamp(self.lengths.integer(sequence), 0, self.capacity)


class CacheReader:
    """Goes through one KV head's keys and values in a sequence, from a position on."""

    def __init__(self, arguments: Arguments, sequence: Value, kv_head: Value, position: Value) -> None:
        self._arguments, self._sequence, self._kv_head = arguments, sequence, kv_head
        self._page_size = maximum(arguments.key_cache.shape[1], 1)
        self._column, self._offset = Variable(position // self._page_size), Variable(position % self._page_size)

    def read(self, key: Pointer, value: Pointer) -> tuple[Value, Value]:
        """Convert the next key and value to floats, and return their scales."""
        a = self._arguments
        self._prefetch()
        page = a.table.integer(self._sequence, self._column.value, absent=self._sequence)
        place = clamp(page, 0, a.key_cache.shape[0] - 1), self._offset.value, self._kv_head
        a.key_cache.read(key, a.key_cache.shape[3], *place, 0)
        a.value_cache.read(value, a.value_cache.shape[3], *place, 0)
        self._offset.value += 1
        with when(self._offset.value.equals(self._page_size)):
            self._column.value, self._offset.value = self._column.value + 1, self._offset.value * 0
        return a.k_scale.number(*place, absent=1.0), a.v_scale.number(*place, absent=1.0)

    def _prefetch(self) -> None:
        """Start to read a later key and value. One head's lie too far apart for the processor to foresee them."""
        a, offset = self._arguments, self._offset.value + _KEYS_AHEAD
        crosses = offset >= self._page_size
        column = minimum(self._column.value + where(crosses, 1, 0), a.table.shape[3] - 1)
        page = a.table.integer(self._sequence, column, absent=self._sequence)
        for cache in (a.key_cache, a.value_cache):
            cache.prefetch(page, where(crosses, offset - self._page_size, offset), self._kv_head)


class Rows:
    """Rows of floats in a task's buffer, each padded with zeros to whole vectors."""

    def __init__(self, buffer: Pointer, width: Value, gap: int = 0) -> None:
        """A `gap` between the rows keeps a column from falling into a few of the cache's sets."""
        self._buffer, self.width = buffer, width + target().lanes - 1 & -target().lanes
        self.pitch = self.width + gap

    def __getitem__(self, index: Operand) -> Pointer:
        return self._buffer + self.pitch * index

    def clear(self, index: Operand) -> None:
        for d in vectors_of(self.width):
            self[index][d] = zeros(F32)
