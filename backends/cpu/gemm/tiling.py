"""Choosing how a GEMM multiplies. A `Tiling` is compiled into the kernels that pack the tokens and multiply them."""

from typing import Literal, NamedTuple

from ..jit import amx
from ..jit.targets import Target
from ..jit.vectors import F32, I8, I16, bits
from .formats import Format
from .panel_layout import PANEL
from .weights import Weight

_FLOAT_PLANES = 3
_BLOCK_BYTES = 2**20
"""A block of packed tokens is at most this large, so that it stays in the second-level cache."""


class Tiling(NamedTuple):
    method: Literal["direct", "staged", "matrix"]
    """Weights are multiplied as they are decoded; or decoded into the first-level cache, for vectors or for AMX."""
    format: Format
    chunk: int
    tokens: int
    vectors: int
    """The sums of this many tokens and vectors of outputs are in registers at a time."""
    block: int
    """The most tokens that share one pass over the weights."""
    planes: int = 1
    """Float tokens that meet byte operands are split into this many rows of bytes, which are multiplied apart."""

    @property
    def operand_words(self) -> int:
        """The size of one row's chunk of operands."""
        return self.chunk * bits(self.format.operand) // 32

    @property
    def row_words(self) -> int:
        """A packed row has its operands, then their float scale and their sum. AMX wants it on whole cache lines."""
        return self.operand_words + (amx.ROW_BYTES // 4 if self.method == "matrix" else 2)

    @property
    def token_words(self) -> int:
        return self.planes * self.row_words

    def block_for(self, chunks: int) -> int:
        fitting = _BLOCK_BYTES // (4 * self.token_words * self.tokens * (chunks or 1))
        return min(self.tokens * (fitting or 1), self.block)


def choose_tiling(weight: Weight, rows: int, int8_tokens: bool, target: Target) -> Tiling:
    format, chunk, as_bytes = weight.format, weight.chunk, weight.format.multiplies_as_bytes(target)
    planes, wide = (1, I16) if int8_tokens else (_FLOAT_PLANES, F32)
    if rows <= 4:
        tokens, planes = 1 if rows == 1 else 4, planes if as_bytes else 1
        vectors = max(PANEL // target.lanes, 2 if weight.in_panels else 1)
        vectors = vectors if tokens * vectors * planes < target.registers else 1
        return Tiling("direct", format(I8 if as_bytes else wide), chunk, tokens, vectors, tokens, planes)
    if target.has_amx and as_bytes and format.fits_int8 and chunk % amx.ROW_BYTES == 0:
        tokens = 2 * amx.ROWS // planes
        return Tiling("matrix", format(I8), chunk, tokens, 4, 128 // tokens * tokens, planes)
    return Tiling("staged", format(I8 if as_bytes and int8_tokens else wide), chunk, 6, target.registers // 8, 96)
