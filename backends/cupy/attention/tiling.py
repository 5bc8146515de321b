"""How attention_decode.cu divides a call among warps. Its headers explain the terms."""

from functools import cache
from typing import NamedTuple

from infiniops.backend import Attention, Call
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..jit.arguments import tile_bytes

STAGES = 2
_REGISTERS_FOR_ROWS = 192


class Tiling(NamedTuple):
    """For one block on each SM."""

    row_tiles: int
    """A crew's, of 8 rows each."""
    keys: int
    """In a chunk."""
    crew: int
    """Its warps."""
    warps: int
    """A block's."""
    shared_bytes: int
    teams: int
    team_size: int
    parts_bytes: int
    """Of one `PartialRow` for each of a crew's rows."""

    def share(self, batch: int) -> tuple[int, int]:
        """The fraction of the work that a team takes. Where that idles few teams, it is a whole number of mean
        sequences, so that sequences of one length are never cut."""
        sequences = ceil_div(batch, self.teams)
        return (sequences, batch) if batch >= 0.85 * sequences * self.teams else (1, self.teams)


@cache
def choose_tiling(call: Call[Attention], tokens: int, cache_itemsize: int) -> Tiling:
    (heads, kv_heads, head_dim), device = call.problem, call.device
    width, all_tiles = 32 * ceil_div(head_dim, 32), ceil_div(tokens * heads // kv_heads, 8)
    tile_registers = width // 4 + width * max(cache_itemsize, 2) // 16  # Its sums, then its queries.
    crews_for_head = ceil_div(all_tiles, min(_REGISTERS_FOR_ROWS // tile_registers, 4))
    row_tiles = ceil_div(all_tiles, crews_for_head)
    if 2 * crews_for_head * kv_heads * call.rows <= device.sm_count:
        row_tiles = ceil_div(row_tiles, 2)  # SMs are to spare, and sharing out rows needs no merging, as keys do.
    team_size = kv_heads * ceil_div(all_tiles, row_tiles)

    keys = 32 if width * cache_itemsize <= 128 and row_tiles <= 2 else 16
    chunk_bytes = tile_bytes(keys, 2 * width * cache_itemsize) + tile_bytes(1, 8 * keys)
    parts_bytes = 8 * row_tiles * 4 * (width + 4)
    warp_bytes = tile_bytes(1, max(STAGES * chunk_bytes, parts_bytes)) + 128
    warps = next(count for count in (8, 4, 2, 1) if count * warp_bytes <= device.shared_memory)

    # The smallest crew that leaves no more teams than sequences: a large one has more ends of sequences to wait out.
    all_warps = device.sm_count * warps
    crew = min(next_power_of_two(all_warps // (call.rows * team_size)), warps)
    teams = max(all_warps // (crew * team_size), 1)
    return Tiling(row_tiles, keys, crew, warps, warps * warp_bytes, teams, team_size, parts_bytes)
