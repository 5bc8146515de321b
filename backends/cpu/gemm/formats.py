"""The weight formats, as the GEMM sees them: how a word of codes becomes operands, and what scales their products.

A word is 32 bits of one output's codes, and a vector holds a word for each of several outputs. `decode` splits it into
n vectors of the format's `operand` type. The i-th holds the inputs i, i + n, ... of each word, which shifts and masks
give with no shuffle. The tokens are put in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from infiniops.formats.fp4 import E2M1_MAGNITUDES
from infiniops.utils.checks import FP8

from ..jit.floats import E4M3_AS_HALF, e4m3_as_half, e8m0, widen
from ..jit.instructions import look_up, unzip
from ..jit.targets import Target
from ..jit.vectors import F32, I8, I16, I32, Element, Operand, Value, bits, target


class Group(NamedTuple):
    """Loads what some outputs have for one group of inputs, given its element type."""

    scales: Callable[[Element], Value]
    zeros: Callable[[Element], Value]


@dataclass(frozen=True)
class Format:
    """A group's share of a result is `sum((decoded - zero) * token) * scale`."""

    code_bits: ClassVar[int]
    fits_int8: ClassVar[bool] = True
    """Whether `decoded - zero` does."""
    operand: Element
    """What the dot instruction multiplies: I8, I16 or F32. For F32, integer codes are decoded to I32."""

    @classmethod
    def multiplies_as_bytes(cls, target: Target) -> bool:
        """Whether the target's `dot` takes the decoded values as bytes. Every such target takes those below 32."""
        return target.family is not None

    @property
    def operands_per_word(self) -> int:
        return bits(self.operand) // self.code_bits

    def decode(self, words: Value) -> list[Value]:
        raise NotImplementedError

    def zero(self, group: Group) -> Operand:
        return 0

    def scale(self, group: Group) -> Operand:
        return 1.0

    def _fields(self, words: Value, width: int) -> list[Value]:
        """Split each operand-sized element into its unsigned fields of this many bits. x86 cannot shift bytes."""
        element, size = I32 if self.operand == F32 else self.operand, bits(self.operand)
        shifted = (words.view(I32).shift_in_zeros(shift).view(element) for shift in range(0, size, width))
        return [each if width == size else each & 2**width - 1 for each in shifted]


class Unsigned4(Format):
    """`w4a16` and `w4a8`."""

    code_bits = 4

    def decode(self, words: Value) -> list[Value]:
        return self._fields(words, self.code_bits)

    def zero(self, group: Group) -> Operand:
        return group.zeros(I8).to(I32, signed=False)

    def scale(self, group: Group) -> Operand:
        return group.scales(F32)


class Unsigned8(Unsigned4):
    """`w8a16`."""

    code_bits = 8
    fits_int8 = False

    @classmethod
    def multiplies_as_bytes(cls, target: Target) -> bool:
        return target.has_byte_dot and target.family == "x86"


class Int8(Format):
    """`w8a8`. x86's dot instruction wants these bytes unsigned, so 128 is added to them and is then the zero point."""

    code_bits = 8

    @classmethod
    def multiplies_as_bytes(cls, target: Target) -> bool:
        return target.has_byte_dot

    def decode(self, words: Value) -> list[Value]:
        if self.operand == I8:
            return [words.view(I8) ^ -128 if self._is_offset else words.view(I8)]
        top, elements = bits(self.operand) - 8, words.view(I16 if self.operand == I16 else I32)
        return [(elements << (top - shift)) >> top for shift in range(0, top + 8, 8)]

    def zero(self, group: Group) -> Operand:
        return 128 if self._is_offset else 0

    @property
    def _is_offset(self) -> bool:
        return self.operand == I8 and target().family == "x86"


class E4M3(Format):
    """`fp8` and `fp8a16`, in float32 by way of float16."""

    code_bits = 8

    @classmethod
    def multiplies_as_bytes(cls, target: Target) -> bool:
        return False

    def decode(self, words: Value) -> list[Value]:
        (first, third), (second, fourth) = (unzip(e4m3_as_half(words.view(I16) << shift)) for shift in (8, 0))
        return [widen(each, torch.float16) for each in (first, second, third, fourth)]

    def scale(self, group: Group) -> Operand:
        return 1 / E4M3_AS_HALF


class BlockE4M3(E4M3):
    """`fp8_block`."""

    def scale(self, group: Group) -> Operand:
        return group.scales(F32) * super().scale(group)


class BFloat16(Format):
    """An unquantized weight. A bfloat16 is the high half of its float32."""

    code_bits = 16

    @classmethod
    def multiplies_as_bytes(cls, target: Target) -> bool:
        return False

    def decode(self, words: Value) -> list[Value]:
        return [(words << 16).view(F32), (words & -(2**16)).view(F32)]


class Float16(BFloat16):
    def decode(self, words: Value) -> list[Value]:
        return [widen(each, torch.float16) for each in unzip(words)]


class MXFP4(Format):
    """Twice an E2M1 value is an integer from -12 to 12, so a table gives that plus 12."""

    code_bits = 4
    _TABLE = tuple(int(12 + 2 * sign * size) for sign in (1, -1) for size in E2M1_MAGNITUDES)

    def decode(self, words: Value) -> list[Value]:
        nibbles = (words.shift_in_zeros(shift).view(I8) & 15 for shift in (0, 4))
        even, odd = (self._fields(look_up(self._TABLE, each), 8) for each in nibbles)
        return [operand for pair in zip(even, odd, strict=True) for operand in pair]

    def zero(self, group: Group) -> Operand:
        return 12

    def scale(self, group: Group) -> Operand:
        return e8m0(group.scales(I8)) * 0.5


class NVFP4(MXFP4):
    def scale(self, group: Group) -> Operand:
        return widen(group.scales(I8), FP8) * 0.5
