"""Intel's matrix unit (AMX): eight tile registers of 16 rows of 64 bytes, and products of whole tiles."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from llvmlite import ir

from .vectors import I8, Operand, Pointer, as_value, call, constant, stack_array

ROWS, ROW_BYTES = 16, 64
_TILES = 8


@cache
def is_granted() -> bool:
    """Ask Linux for the use of the tile registers, which it enables for each process."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0)


@contextmanager
def configured() -> Iterator[None]:
    """Give every tile its full size. They are released afterwards, so that a context switch need not save them."""
    palette, widths, heights = [1] + [0] * 15, [ROW_BYTES, 0] * _TILES + [0] * 16, [ROWS] * _TILES + [0] * 8
    settings = stack_array(I8, 64)
    settings[0] = constant(palette + widths + heights, I8)
    call("llvm.x86.ldtilecfg", ir.VoidType(), settings)
    yield
    call("llvm.x86.tilerelease", ir.VoidType())


def clear(tile: int) -> None:
    call("llvm.x86.tilezero", ir.VoidType(), constant(tile, I8))


def load(tile: int, words: Pointer, pitch: Operand) -> None:
    """The rows are `pitch` 32-bit words apart, as they are for `store`."""
    call("llvm.x86.tileloadd64", ir.VoidType(), constant(tile, I8), words.view(I8), as_value(4 * pitch))


def store(tile: int, words: Pointer, pitch: int) -> None:
    call("llvm.x86.tilestored64", ir.VoidType(), constant(tile, I8), words.view(I8), as_value(4 * pitch))


def dot(sums: int, a: int, b: int) -> None:
    """Add the product of two tiles of int8 to a tile of int32. Each row of `b` has 4 inputs of 16 outputs."""
    call("llvm.x86.tdpbssd", ir.VoidType(), *(constant(each, I8) for each in (sums, a, b)))


def dot_bfloat16(sums: int, a: int, b: int) -> None:
    """Likewise for tiles of bfloat16, with 2 inputs in a row of `b`, and sums of float32. Subnormals count as zero."""
    call("llvm.x86.tdpbf16ps", ir.VoidType(), *(constant(each, I8) for each in (sums, a, b)))
