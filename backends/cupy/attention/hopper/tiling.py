"""The tile sizes of flash_attention.cu. kernels/attention/hopper/storage.cuh explains the terms."""

from functools import cache
from typing import NamedTuple

from infiniops.utils.arithmetic import ceil_div

_WIDEST_OUTPUT = 256
"""A warpgroup's registers hold this many columns of its 64 rows."""


class Tiling(NamedTuple):
    key_width: int
    """The keys' columns, padded to a multiple of 64."""
    out_columns: int
    """The output's columns in one consumer warpgroup."""
    wide: bool
    latent: bool
    consumers: int
    keys: int
    """The keys in a KV tile, which is one pipeline stage."""
    stages: int
    query_stages: int
    producer_registers: int
    query_in_registers: bool = False
    """This saves shared memory's bandwidth, which reading both operands from it nearly exhausts."""

    @property
    def rows(self) -> int:
        return 64 if self.wide else 64 * self.consumers

    def shared_bytes(self, slot_scales: bool) -> int:
        """The size of `SharedStorage`."""
        value_width = self.out_columns * (1 + self.wide)
        kv_width = max(self.key_width, value_width) if self.latent else self.key_width + value_width
        tiles = 2 * (self.query_stages * self.rows * self.key_width + self.stages * self.keys * kv_width)
        handoff = self.wide * 128 * (self.keys + 8)
        return 1024 * ceil_div(tiles + handoff + slot_scales * self.stages * 8 * self.keys + 512, 1024)


@cache
def choose_tiling(head_dim: int, value_dim: int, latent: bool, copies_async: bool, slot_scales: bool) -> Tiling:
    """Unless it `copies_async`, the producer holds a KV tile in registers, which leaves the consumers fewer."""
    key_width, value_width = 64 * ceil_div(head_dim, 64), 64 * ceil_div(value_dim, 64)
    if max(key_width, value_width) > _WIDEST_OUTPUT:
        half_width = 64 * ceil_div(value_dim, 128)
        keys = 64 if latent or key_width + 2 * half_width <= 576 else 32
        return Tiling(key_width, half_width, True, latent, 2, keys, 2, 1, 56 if copies_async else 104)
    # The scores must fit in registers beside the output, and beside any scales of their keys.
    keys = 128 if key_width + value_width <= 256 and value_width <= 128 and not slot_scales else 64
    if value_width == _WIDEST_OUTPUT and not copies_async:
        keys = 32
    registers = 56 if copies_async else 72 if keys * (key_width + value_width) <= 64 * 256 else 104
    tiling = Tiling(key_width, value_width, False, False, 2, keys, 2, 2 if key_width <= 192 else 1, registers)
    if not copies_async or slot_scales:
        return tiling
    if key_width == value_width == 64:  # The exponentials are the limit, and a third warpgroup helps.
        return tiling._replace(consumers=3, stages=4, producer_registers=32)
    if key_width == value_width == 128:
        return tiling._replace(stages=3, query_stages=1, query_in_registers=True)
    return tiling
