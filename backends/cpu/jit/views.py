"""How a kernel sees a tensor, whatever its dtype and strides.

A kernel computes on rows of float32 in its scratch memory. Each tensor comes with the addresses of two small functions
that convert its rows from and to that form, so one compiled kernel serves every dtype and every stride.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .compiler import load
from .floats import STORAGE, narrow, widen
from .instructions import prefetch
from .targets import Target
from .vectors import (
    F32,
    I8,
    I32,
    I64,
    Element,
    Operand,
    Pointer,
    Value,
    Variable,
    bits,
    call_address,
    loop,
    maximum,
    minimum,
    stack_array,
    target,
    when,
    where,
    zeros,
)

_DIMENSIONS = 4
_ABSENT = (0,) * 4 + (1,) * _DIMENSIONS + (0,) * _DIMENSIONS


def describe(tensor: Tensor | None, target: Target) -> Sequence[int]:
    """The integers that a `View` is made of. The first is left for the tensor's address."""
    if tensor is None:
        return _ABSENT
    missing, conversions = _DIMENSIONS - tensor.ndim, _conversions(tensor.dtype, target)
    return 0, tensor.itemsize, *conversions, *(1,) * missing, *tensor.shape, *(0,) * missing, *tensor.stride()


class View:
    """A tensor of up to four dimensions, or None. Indices align at the last dimension and broadcast, as in NumPy."""

    def __init__(self, integers: Iterator[Value]) -> None:
        self._address, self._itemsize, self._reader, self._writer = (next(integers) for _ in range(4))
        self.shape = [next(integers) for _ in range(_DIMENSIONS)]
        self.strides = [next(integers) * self._itemsize for _ in range(_DIMENSIONS)]
        """These count bytes."""
        self.given = self._itemsize > 0

    def pointer(self, element: Element, *indices: Operand) -> Pointer:
        place = Pointer.at(self._address, I8)
        for index, stride in zip(reversed(indices), reversed(self.strides), strict=False):
            place += stride * index
        return place.view(element)

    def read(self, row: Pointer, count: Operand, *indices: Operand) -> None:
        """Convert `count` elements from `indices` on to floats in `row`, and fill its last vector with zeros."""
        call_address(self._reader, row.address, self.pointer(I8, *indices).address, self.strides[-1], count)

    def write(self, row: Pointer, count: Operand, *indices: Operand) -> None:
        """Round `count` floats of `row` into the elements from `indices` on."""
        call_address(self._writer, row.address, self.pointer(I8, *indices).address, self.strides[-1], count)

    def prefetch(self, *indices: Operand) -> None:
        """Start to bring a row into the cache, if it is contiguous. The indices need not be valid."""
        for offset in loop(0, self.shape[-1] * self._itemsize, 64):
            prefetch(self.pointer(I8, *indices, 0) + offset)

    def number(self, *indices: Operand, absent: Operand = 0.0) -> Value:
        """One element as a float, or `absent` if the tensor is None."""
        row = stack_array(F32, target().lanes)
        row[0] = absent
        with when(self.given):
            self.read(row, 1, *indices)
        return row[0]

    def set_number(self, value: Value, *indices: Operand) -> None:
        row = stack_array(F32, target().lanes)
        row[0] = value.broadcast(target().lanes)
        self.write(row, 1, *indices)

    def integer(self, *indices: Operand, absent: Operand = 0) -> Value:
        """One element of an int32 or int64 tensor, or `absent` if the tensor is None."""
        result = Variable(absent)
        for element in (I32, I64):
            with when(self._itemsize.equals(bits(element) // 8)):
                result.value = self.pointer(element, *indices)[0].to(I64)
        return result.value


@cache
def _conversions(dtype: torch.dtype, target: Target) -> tuple[int, ...]:
    return tuple(load(partial(each, dtype), 4, target) for each in (_read, _write)) if dtype in STORAGE else (0, 0)


def _read(dtype: torch.dtype, floats: Value, elements: Value, stride: Value, count: Value) -> None:
    row, source, lanes = Pointer.at(floats, F32), Pointer.at(elements, STORAGE[dtype]), target().lanes
    whole, gathered = _in_whole_vectors(source, stride, count), stack_array(source.element, lanes)
    for k in loop(0, whole, lanes):
        row[k] = widen(source.load(k), dtype)
    for k in loop(whole, count, lanes):
        gathered[0] = zeros(source.element)
        for i in loop(0, minimum(count - k, lanes)):
            gathered[i] = (source.view(I8) + (k + i) * stride).view(source.element)[0]
        row[k] = widen(gathered.load(), dtype)


def _write(dtype: torch.dtype, floats: Value, elements: Value, stride: Value, count: Value) -> None:
    row, destination, lanes = Pointer.at(floats, F32), Pointer.at(elements, STORAGE[dtype]), target().lanes
    whole, scattered = _in_whole_vectors(destination, stride, count), stack_array(destination.element, lanes)
    for k in loop(0, whole, lanes):
        destination[k] = narrow(row.load(k), dtype)
    for k in loop(whole, count, lanes):
        scattered[0] = narrow(row.load(k), dtype)
        for i in loop(0, minimum(count - k, lanes)):
            (destination.view(I8) + (k + i) * stride).view(destination.element)[0] = scattered[i]


def _in_whole_vectors(elements: Pointer, stride: Value, count: Value) -> Value:
    """How many of the elements can be loaded or stored as vectors. The rest go one by one."""
    return where(stride.equals(bits(elements.element) // 8), maximum(count, 0) & -target().lanes, 0)
