"""Addressing in a paged KV cache, or in its scales."""

import triton
import triton.language as tl

from ..codes import widen


@triton.jit
def locate(tensor: tl.tensor, stride: tl.tuple, slots: tl.tuple) -> tl.tensor:
    """Return the pointers to the heads at `slots`, which is `(page, offset, kv_head)`."""
    page, offset, kv_head = slots
    return (
        tensor
        + kv_head * stride[2]
        + (_unsigned(page) * _unsigned(stride[0]) + _unsigned(offset) * _unsigned(stride[1]))
    )


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    """Widen a number that is not negative. Two that come from 32 bits this way multiply in one instruction."""
    return _as_uint32(x).to(tl.int64)


@triton.jit
def _as_uint32(x: tl.tensor) -> tl.tensor:
    """Make an int32 that is not negative unsigned, which also divides faster. An int64 stays as it is."""
    x += tl.zeros((), tl.int32)  # A stride of 1 comes as a constant, as does a loop's index in the interpreter.
    return x.to(tl.uint32) if x.dtype == tl.int32 else x


@triton.jit
def find_pages(
    paging: tl.tuple, step: tl.tensor, end: tl.tensor, KEYS: tl.constexpr, PAGE_SIZE: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Return the pages of a sequence's `KEYS` positions from `step` on, or the one page that holds them all.

    `paging` is `(the sequence's row of the block table or None, its stride, sequence, pages)`. `RUN` divides `step`,
    `KEYS` and `PAGE_SIZE`, so each run of that many positions lies in one page, and needs only one division. Positions
    from `end` on get an arbitrary page.
    """
    table, stride, page, pages = paging
    if PAGE_SIZE is not None:
        run = 0 if RUN == KEYS else tl.arange(0, KEYS) // RUN
        first = step + run * RUN
        index = _unsigned(step // RUN) + run if RUN == PAGE_SIZE else _unsigned(_as_uint32(first) // PAGE_SIZE)
        page = tl.load(table + index * _unsigned(stride), mask=first < end, other=0)
        page = tl.minimum(tl.maximum(page, 0), pages - 1)
    return page


@triton.jit
def find_offsets(step: tl.tensor, KEYS: tl.constexpr, PAGE_SIZE: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Return where those positions lie in their pages."""
    keys = tl.arange(0, KEYS)
    if PAGE_SIZE is None:
        offsets = step + keys
    elif RUN == PAGE_SIZE:
        offsets = keys % RUN
    else:
        offsets = _as_uint32(step + (0 if RUN == KEYS else keys // RUN * RUN)) % PAGE_SIZE + keys % RUN
    return offsets


@triton.jit
def is_below(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return `0 <= x < limit` in one comparison. `limit` must not be negative."""
    UNSIGNED: tl.constexpr = tl.uint32 if x.dtype == tl.int32 and limit.dtype == tl.int32 else tl.uint64
    return x.to(tl.int64).to(UNSIGNED) < limit.to(UNSIGNED)


@triton.jit
def load_columns(
    rows: tl.tensor,
    stride: tl.tensor,
    valid: tl.tensor,
    FIRST: tl.constexpr,
    COLUMNS: tl.constexpr,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr = False,
) -> tl.tensor:
    """Load some columns of the `valid` rows, given a pointer to each row. All else is zero."""
    d = FIRST + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    return widen(tl.load(rows[:, None] + d * stride, mask=valid[:, None] & (d < width), other=0.0), DTYPE, PTX)


@triton.jit
def prefetch_columns(
    rows: tl.tensor, stride: tl.tensor, FIRST: tl.constexpr, COLUMNS: tl.constexpr, width: tl.tensor
) -> None:
    """Prefetch some 16-bit columns of the rows into an NVIDIA GPU's L2, a cache line at a time."""
    d = tl.minimum(FIRST + 64 * tl.arange(0, (COLUMNS + 63) // 64), width - 1).to(tl.int64)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [rows[:, None] + d * stride], tl.int32, False, 1)


@triton.jit
def keep_layout(values: tl.tensor) -> tl.tensor:
    """Make the compiler widen 8-bit values to float16 as they lie in memory, and only then transpose them for the MMA.

    It would transpose first, which NVIDIA's GPUs do a byte at a time. It moves nothing across impure assembly.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, False, 2)


@triton.jit
def load_scales(scales: tl.tensor, stride: tl.tuple, slots: tl.tuple, valid: tl.tensor) -> tl.tensor:
    """Load the scales of the `valid` slots, as a float32 row."""
    return tl.load(locate(scales, stride, slots), mask=valid, other=0.0).to(tl.float32)[None, :]
