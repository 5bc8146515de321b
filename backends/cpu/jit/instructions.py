"""The operations that each instruction set has its own way to do."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from llvmlite import ir

from .vectors import F32, I8, I16, I32, Pointer, Value, alike, call, constant, target, vector


def multiply_add(a: Value, b: Value | float, c: Value | float) -> Value:
    """`a * b + c`, which is rounded once where the target can."""
    return float_function("fmuladd", *alike(a, b, c))


def float_function(name: str, x: Value, *others: Value) -> Value:
    """One of LLVM's functions of floats, such as "sqrt"."""
    return call(f"llvm.{name}.{f'v{x.lanes}' if x.lanes else ''}f32", x.ir.type, x, *others)


def dot(sums: Value, a: Value, b: Value) -> Value:
    """Add to each 32-bit lane of `sums` the products of that lane's elements in `a` and `b`. Nothing saturates.

    The elements are floats, 16-bit integers or, except on the portable target, bytes. x86 reads the bytes of `a` as
    unsigned. Without `has_byte_dot` they must be below 32.
    """
    family, kind, width = target().family, sums.ir.type, 32 * sums.lanes
    if a.element == F32:
        return multiply_add(a, b, sums)
    if family == "x86" and target().has_byte_dot:
        name = "vpdpbusd" if a.element == I8 else "vpdpwssd"
        return call(f"llvm.x86.avx512.{name}.{width}", kind, sums, a.view(I32), b.view(I32))
    if a.element == I8 and family == "arm":
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, sums, a, b)
    if a.element == I8:
        return dot_of_small_bytes(sums, [(a, b)])
    if family == "x86":
        return sums + call("llvm.x86.avx2.pmadd.wd", kind, a, b)
    products = a.to(I32) * b.to(I32)
    return sums + (products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2)))


def dot_of_small_bytes(sums: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
    """AVX2's `dot` of up to four pairs, with the bytes of each `a` below 32. Their products are added in 16 bits."""
    ones = constant(1, I16, 2 * sums.lanes)
    return dot(sums, reduce(add, (call("llvm.x86.avx2.pmadd.ub.sw", ones.ir.type, *pair) for pair in pairs)), ones)


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Replace each byte, which is below 16, by that entry of a table of bytes."""
    kind, entries = indices.ir.type, constant([*table] * (indices.lanes // 16), I8)
    if target().family == "x86":
        name = "avx512.pshuf.b.512" if indices.lanes == 64 else "avx2.pshuf.b"
        return call(f"llvm.x86.{name}", kind, entries, indices)
    if target().family == "arm":
        return call("llvm.aarch64.neon.tbl1.v16i8", kind, entries, indices)
    return vector([entries.lane(indices.lane(index)) for index in range(indices.lanes)])


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of 32-bit elements, with shuffles that are each one instruction on every target."""
    rows, lanes = list(rows), len(rows)
    for width in (1, 2):  # These rounds transpose each 4 x 4 block within its 128 bits.
        low = [i // 4 * 4 + i // width % 2 * lanes + (i % 4 // 2 if width == 1 else i % 2) for i in range(lanes)]
        rows = _exchange(rows, width, low, [index + 2 for index in low])
    rows = [rows[i // 4 * 4 + (0, 2, 1, 3)[i % 4]] for i in range(lanes)]
    for distance in (each for each in (4, 8) if each < lanes):  # These move whole blocks.
        even = [index for index in range(2 * lanes) if not index & 4]
        rows = _exchange(rows, distance, even, [index + 4 for index in even])
    return rows


def _exchange(rows: list[Value], distance: int, first: list[int], second: list[int]) -> list[Value]:
    return [
        rows[i & ~distance].shuffle(second if i & distance else first, rows[i | distance]) for i in range(len(rows))
    ]


def unzip(pairs: Value) -> tuple[Value, Value]:
    """Split a vector into the low and the high 16 bits of its 32-bit lanes."""
    halves = pairs.view(I16)
    return halves.shuffle(range(0, halves.lanes, 2)), halves.shuffle(range(1, halves.lanes, 2))


def prefetch(place: Pointer, level: int = 2) -> None:
    """Start to read a cache line into the cache of this level. The address need not be valid."""
    read, locality, data = (constant(each, I32) for each in (0, 4 - level, 1))
    call("llvm.prefetch.p0", ir.VoidType(), place.view(I8), read, locality, data)


def pause() -> None:
    """Tell the core that this thread is spinning, so that its other hardware thread runs faster."""
    if target().family == "x86":
        call("llvm.x86.sse2.pause", ir.VoidType())
