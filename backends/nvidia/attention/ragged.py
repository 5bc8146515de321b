"""The tokens and tiles of a ragged batch.

Each sequence's rows are cut into tiles of their own. The padding before the first sequence and after the last counts as
two more sequences, -1 and B, which have no keys.
"""

import triton
import triton.language as tl

from infiniops.utils.arithmetic import ceil_div


def most_tiles(rows: int, batch: int, tile_rows: int) -> int:
    """The most tiles that a batch can have: each sequence may end in a partial one."""
    return min(rows // tile_rows + batch + 2, rows)


def likely_tiles(tokens: int, gqa_ratio: int, batch: int, tile_rows: int) -> int:
    """The fewest tiles that a batch can have without padding or empty sequences. Most batches have about as many."""
    return max(ceil_div(tokens * gqa_ratio, tile_rows), min(batch, tokens), 1)


@triton.jit
def starts_fall(ragged: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """Return whether any start lies below the one before it. `ragged` is `(starts, stride, B, tokens)`."""
    drop = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, ragged[2], BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        drop = tl.maximum(drop, _start(sequence, ragged) - _start(sequence + 1, ragged))
    return tl.max(drop) > 0


@triton.jit
def tokens_of(sequence: tl.tensor, ragged: tl.tuple, falls: tl.tensor) -> tl.tuple:
    """Return the first of a sequence's tokens, and their number.

    Where the starts fall, a sequence gives up the tokens that an earlier one claims. Otherwise `most_tiles` would fail.
    """
    start = _start(sequence, ragged)
    if falls:
        for earlier in range(ragged[2]):
            start = tl.maximum(start, _start(tl.minimum(earlier, sequence), ragged))
    return start, tl.maximum(_start(sequence + 1, ragged) - start, 0)


@triton.jit
def _start(sequence: tl.tensor, ragged: tl.tuple) -> tl.tensor:
    starts, stride, batch, tokens = ragged
    start = tl.load(starts + sequence.to(tl.int64) * stride, mask=(sequence >= 0) & (sequence <= batch), other=0)
    return tl.where(sequence > batch, tokens, tl.minimum(tl.maximum(start, 0), tokens)).to(tl.int32)
