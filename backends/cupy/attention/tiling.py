"""How decode.cuh divides a call among warps. kernels/attention/arguments.cuh explains the terms."""

from functools import cache
from typing import NamedTuple

from infiniops.backend import Attention, Call
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..jit.arguments import tile_bytes

STAGES = 2
_REGISTERS_FOR_ROWS = 192


class Tiling(NamedTuple):
    """The tile sizes and the split-KV schedule, for a grid with one block on each SM."""

    row_tiles: int
    """The MMA tiles in a query tile, of 8 rows each."""
    keys: int
    """The keys in a KV tile, which is one pipeline stage."""
    tile_warps: int
    """The warps that compute one query tile."""
    warps: int
    """The warps in a block."""
    shared_bytes: int
    workers: int
    """The number of split-KV workers."""
    tiles_per_worker: int
    """The query tiles of one sequence, all of which each worker computes."""
    partials_bytes: int
    """The size of one `PartialRow` for each row of a query tile."""

    def range_fraction(self, batch: int) -> tuple[int, int]:
        """Return a worker's stream-K range, as the numerator and denominator of a fraction of all the work.

        If it leaves few workers idle, the range is a whole number of average sequences, so that sequences of equal
        length are never split.
        """
        sequences = ceil_div(batch, self.workers)
        return (sequences, batch) if batch >= 0.85 * sequences * self.workers else (1, self.workers)


@cache
def choose_tiling(call: Call[Attention], tokens: int, cache_itemsize: int) -> Tiling:
    (heads, kv_heads, head_dim), device = call.problem, call.device
    padded_dim, all_row_tiles = 32 * ceil_div(head_dim, 32), ceil_div(tokens * heads // kv_heads, 8)
    # These hold the accumulators and the query fragments.
    tile_registers = padded_dim // 4 + padded_dim * max(cache_itemsize, 2) // 16
    tiles_per_head = ceil_div(all_row_tiles, min(_REGISTERS_FOR_ROWS // tile_registers, 4))
    row_tiles = ceil_div(all_row_tiles, tiles_per_head)
    if 2 * tiles_per_head * kv_heads * call.rows <= device.sm_count:
        # SMs would be idle, and splitting the rows, unlike splitting the keys, needs no combine.
        row_tiles = ceil_div(row_tiles, 2)
    tiles_per_worker = kv_heads * ceil_div(all_row_tiles, row_tiles)

    keys = 32 if padded_dim * cache_itemsize <= 128 and row_tiles <= 2 else 16
    kv_tile_bytes = tile_bytes(keys, 2 * padded_dim * cache_itemsize) + tile_bytes(1, 8 * keys)
    partials_bytes = 8 * row_tiles * 4 * (padded_dim + 4)
    warp_bytes = tile_bytes(1, max(STAGES * kv_tile_bytes, partials_bytes)) + 128
    warps = next(count for count in (8, 4, 2, 1) if count * warp_bytes <= device.shared_memory)

    # Give a query tile the fewest warps that leave no more workers than sequences. With more warps, a worker takes more
    # sequences, and its warps synchronize at the end of each.
    all_warps = device.sm_count * warps
    tile_warps = min(next_power_of_two(all_warps // (call.rows * tiles_per_worker)), warps)
    workers = max(all_warps // (tile_warps * tiles_per_worker), 1)
    return Tiling(row_tiles, keys, tile_warps, warps, warps * warp_bytes, workers, tiles_per_worker, partials_bytes)
