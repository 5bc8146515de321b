"""Finding a program's tile in a ragged batch, on the device, so that one captured graph serves any lengths.

Each sequence's rows are cut into tiles of their own. The padding before the first sequence and after the last counts as
two more sequences, -1 and B, which have no keys.
"""

import triton
import triton.language as tl

from infiniops.utils.arithmetic import ceil_div

_SCAN = tl.constexpr(256)


def most_tiles(rows: int, batch: int, tile_rows: int) -> int:
    """The most tiles that a batch can have: each sequence may end in a partial one."""
    return min(rows // tile_rows + batch + 2, rows)


def likely_tiles(tokens: int, gqa_ratio: int, batch: int, tile_rows: int) -> int:
    """The fewest tiles that a batch can have without padding or empty sequences. Most batches have about as many."""
    return max(ceil_div(tokens * gqa_ratio, tile_rows), min(batch, tokens), 1)


@triton.jit
def find_tile(tile: tl.tensor, ragged: tl.tuple, gqa_ratio: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Return a tile's sequence, and its index there. A tile past the last belongs to sequence B, and has no rows.

    `ragged` is `(query_starts, its stride, B, tokens)`.
    """
    batch = ragged[2]
    sequence, tiles_before, tiles_so_far = tl.full((), -1, tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for first in range(-1, batch, _SCAN):
        sequences = first + tl.arange(0, _SCAN)
        _, count = tokens_of(sequences, ragged)
        tiles = tl.where(sequences < batch, tl.cdiv(count * gqa_ratio, ROWS), 0).to(tl.int32)
        earlier = (tiles_so_far + tl.cumsum(tiles, 0) <= tile) & (sequences < batch)
        sequence += tl.sum(earlier.to(tl.int32))
        tiles_before += tl.sum(tl.where(earlier, tiles, 0))
        tiles_so_far += tl.sum(tiles)
    return sequence, tile - tiles_before


@triton.jit
def tokens_of(sequence: tl.tensor, ragged: tl.tuple) -> tl.tuple:
    """Return the first of a sequence's tokens, and their number."""
    start = _start(sequence, ragged)
    return start, tl.maximum(_start(sequence + 1, ragged) - start, 0)


@triton.jit
def _start(sequence: tl.tensor, ragged: tl.tuple) -> tl.tensor:
    starts, stride, batch, tokens = ragged
    start = tl.load(starts + sequence.to(tl.int64) * stride, mask=(sequence >= 0) & (sequence <= batch), other=0)
    return tl.where(sequence > batch, tokens, tl.minimum(tl.maximum(start, 0), tokens)).to(tl.int32)
