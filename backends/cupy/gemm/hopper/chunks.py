"""When to make aligned copies of 8-bit operands that TMA cannot read, and how to chunk the GEMM to bound them."""

from itertools import product

from infiniops.backend import Call, Gemm
from infiniops.formats.block_scales import BLOCK
from infiniops.ops.scaled_gemm import ScaledGemm
from infiniops.utils.arithmetic import ceil_div

from ...jit.arguments import copy_bytes
from ...work_per_sm import tiles_per_sm
from ..align_rows import has_aligned_rows

_MOST_COPIED_BYTES = 60_000_000

Chunk = tuple[slice, slice]
"""A range of the result's rows, and a range of its columns."""
WHOLE = (slice(None), slice(None))


def needs_aligned_copy(gemm: ScaledGemm) -> bool:
    """Whether the multistage kernel would load long rows a byte at a time, which takes far longer than a copy."""
    return not gemm.groups and gemm.tokens.shape[1] > 256 and 0 in map(copy_bytes, (gemm.tokens, gemm.weights))


def copy_pays(call: Call[Gemm], gemm: ScaledGemm) -> bool:
    """Whether the batch is large enough for the wgmma kernel to make up for any copies."""
    few_rows = (32 if tiles_per_sm(call) <= 3 else 64) * max(gemm.groups, 1)
    return call.rows > few_rows or (has_aligned_rows(gemm.tokens) and has_aligned_rows(gemm.weights))


def split_into_chunks(call: Call[Gemm], gemm: ScaledGemm) -> list[Chunk]:
    """Return chunks whose copies fit the workspace, largest first, or an empty list if they cannot be made to fit.

    Whether they fit depends only on the batch's range, so that one call builds the kernels for the whole range.
    """
    (m, k), n = gemm.tokens.shape, gemm.weights.shape[-2]
    copies_tokens, copies_weights = (not has_aligned_rows(each) for each in (gemm.tokens, gemm.weights))
    copied_rows = copies_tokens * call.rows + copies_weights * gemm.weights.numel() // k
    most_rows = _MOST_COPIED_BYTES // (k + 31)
    if copied_rows <= most_rows:
        return [WHOLE]
    if gemm.groups or not (blocks := most_rows // (copies_tokens + copies_weights) // BLOCK):
        return []
    return [*product(_split(m, blocks if copies_tokens else m), _split(n, blocks if copies_weights else n))]


def _split(size: int, most_blocks: int) -> list[slice]:
    """Split evenly, and only between the blocks of any block scales."""
    step = BLOCK * ceil_div(size, BLOCK * ceil_div(size, BLOCK * most_blocks))
    return [slice(start, start + step) for start in range(0, size, step)]
