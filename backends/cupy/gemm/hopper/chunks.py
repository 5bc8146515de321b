"""When an 8-bit product copies operands that the copy engine cannot follow, and how much of them at a time."""

from itertools import product

from infiniops.backend import Call
from infiniops.formats.block_scales import BLOCK
from infiniops.ops.scaled_gemm import Stack
from infiniops.utils.arithmetic import ceil_div

from ...jit.kernel import copy_bytes
from ..multistage import tiles_per_sm
from .align_rows import has_aligned_rows

_MOST_COPIED_BYTES = 60_000_000

Slab = tuple[slice, slice]
"""Some of the result's rows and columns."""
WHOLE = (slice(None), slice(None))


def crawls_uncopied(stack: Stack) -> bool:
    """Whether the general kernel would load long rows a byte at a time, which takes far longer than a copy."""
    return not stack.groups and stack.tokens.shape[1] > 256 and 0 in map(copy_bytes, (stack.tokens, stack.weights))


def plan_slabs(call: Call, stack: Stack) -> list[Slab]:
    """The parts in which to multiply; none if copies would not pay, or not fit.

    Which of the two it is follows from the batch's range, so that one call in the range builds the kernels for all.
    """
    (m, k), n = stack.tokens.shape, stack.weights.shape[-2]
    copies_tokens, copies_weights = (not has_aligned_rows(each) for each in (stack.tokens, stack.weights))
    copied = copies_tokens * call.rows + copies_weights * stack.weights.numel() // k  # In rows, as is the room.
    room = _MOST_COPIED_BYTES // (k + 31)
    few_rows = (32 if tiles_per_sm(call) <= 3 else 64) * max(stack.groups, 1)
    if copied and call.rows <= few_rows and not crawls_uncopied(stack):
        return []
    if copied <= room:
        return [WHOLE]
    if stack.groups or not (blocks := room // (copies_tokens + copies_weights) // BLOCK):
        return []
    return [*product(_cut(m, blocks if copies_tokens else m), _cut(n, blocks if copies_weights else n))]


def _cut(size: int, most_blocks: int) -> list[slice]:
    """Evenly, and between the blocks of any scales."""
    step = BLOCK * ceil_div(size, BLOCK * ceil_div(size, BLOCK * most_blocks))
    return [slice(start, start + step) for start in range(0, size, step)]
