"""The tiles of the attention kernel. A row is one head of one query token."""

import sys
from typing import NamedTuple

from infiniops.backend import Attention, Call, Device
from infiniops.ops.attention_decode import AttentionDecode, CacheAttention
from infiniops.utils.arithmetic import ceil_div, next_power_of_two

from ..gemm.tiles import float32_precision

_SMALLEST_DIM = 32


class Tiling(NamedTuple):
    rows: int
    keys: int
    head_dim: int
    extra_dim: int
    """Triton's sizes are powers of two, so wide keys come in two parts, such as 512 and 64. Otherwise it is 0."""
    value_dim: int
    """A program computes this many of the result's columns. Where that is not all, each computes the logits again."""
    precision: str
    warps: int = 4
    stages: int = 1
    programs_per_sm: int = 1
    """How many programs fill an SM."""
    registers: int | None = None
    """A limit for each thread, where the compiler might take too many for those programs to run together."""
    in_float16: bool = False
    """Whether the MMAs take float16 whatever the query is. An 8-bit cache converts to that in a quarter of the time."""
    specialized: bool = True
    """Whether the kernel is built for its widths and its pages' runs, and masks only the steps that hide a key.

    That saves instructions, which a narrow tile of a few rows does not lack.
    """
    splits_columns: bool = False
    """Whether two warpgroups take half of each MMA's columns. One alone has no registers for 64 rows of 512."""
    prefetches: bool = False
    """Whether keys go to L2 two steps early. With two stages, Triton starts a load only just before it waits for it."""

    @property
    def widest(self) -> int:
        """The width of the keys or of the values, whichever is more."""
        return max(self.head_dim + self.extra_dim, self.value_dim)

    def value_parts(self, value_dim: int) -> int:
        """How many programs share the result's columns."""
        return ceil_div(value_dim, self.value_dim)

    def keys_hold_values(self, operands: CacheAttention) -> bool:
        """Whether the first part of a tile of keys is also its values, which then need no load."""
        return operands.latent and self.head_dim == self.value_dim >= operands.value_dim

    def resident_programs(self, device: Device) -> int:
        """How many programs run at once."""
        return self.programs_per_sm * device.sm_count


def choose_tiling(call: Call[Attention], operands: CacheAttention, itemsize: int) -> Tiling:
    """`itemsize` is that of the MMA's operands."""
    device, width, value_dim = call.device, call.problem.head_dim, _padded(operands.value_dim)
    head_dim, extra_dim = _padded(width), 0
    if width > 128 and 4 * width <= 3 * head_dim:
        head_dim, extra_dim = head_dim // 2, _padded(width - head_dim // 2)
    widest, precision = max(head_dim + extra_dim, value_dim), float32_precision(device)
    if widest > 256 and itemsize == 4:  # The two tf32 parts of such a query would not fit in shared memory.
        precision = "bf16x3" if device.vendor == "nvidia" else precision
        return Tiling(16, 16, head_dim, extra_dim, min(value_dim, 128), precision)

    keys = min(16384 // (max(head_dim, value_dim) * itemsize), 64)  # A tile's keys and values take about 32 KB.
    if widest > 256 and device.shared_memory >= 160 * 1024:
        keys *= 2
    tiling = Tiling(16, keys, head_dim, extra_dim, value_dim, precision)
    decodes, ratio = isinstance(operands, AttentionDecode), call.problem.heads // call.problem.kv_heads
    # These rows of a sequence share a KV head. A prefill fills any tile.
    rows = ratio * operands.tokens if isinstance(operands, AttentionDecode) else sys.maxsize
    if itemsize == 4 or device.vendor != "nvidia":
        if decodes:
            return tiling._replace(stages=2, programs_per_sm=4, specialized=False)
        return tiling._replace(rows=64 if widest <= 128 else 32)
    tiling = tiling._replace(stages=2)
    if device.has_wgmma and value_dim == 512 and tiling.keys_hold_values(operands):
        return _hopper_latent(tiling, rows, operands)
    if device.has_wgmma and value_dim == 512 and rows > 32:
        return _hopper_wide(tiling, rows, operands)
    if widest > 256 and rows > 16:
        return tiling._replace(rows=32, warps=8)
    if decodes:
        return _decode(tiling, device, rows, operands)
    if device.has_wgmma and widest <= 128:
        return _hopper_prefill(tiling, call, operands)
    if device.has_wgmma and not extra_dim:
        return tiling._replace(rows=128, warps=8, keys=keys * operands.key_cache.itemsize)
    # Each warp keeps its own rows as long as the tile of results is no wider than it is tall.
    return tiling._replace(rows=128, warps=8, value_dim=min(value_dim, 128))


def _decode(tiling: Tiling, device: Device, rows: int, operands: CacheAttention) -> Tiling:
    """`rows` of a sequence share each KV head. Every tile of them reads the cache again."""
    widest, is_8_bit = tiling.widest, operands.key_cache.itemsize == 1
    if widest <= 128 and rows > 16 and device.has_wgmma and not is_8_bit:
        return tiling._replace(rows=64, stages=3, programs_per_sm=2)
    tiling = tiling._replace(programs_per_sm=4, specialized=False)
    if widest > (256 if is_8_bit else 128):
        return tiling
    tiling = tiling._replace(registers=128, in_float16=is_8_bit)
    if widest > 128:
        return tiling._replace(keys=64, warps=8, stages=3, programs_per_sm=2) if device.has_wgmma else tiling
    return tiling._replace(rows=32) if rows > 16 else tiling._replace(keys=128 if widest == 64 else tiling.keys)


def _hopper_latent(tiling: Tiling, rows: int, operands: CacheAttention) -> Tiling:
    """One program fills an SM's shared memory. `wgmma` needs 64 rows, whose queries take the room of a 16-bit stage."""
    tiling, is_8_bit = tiling._replace(keys=64, warps=8, stages=3), operands.key_cache.itemsize == 1
    if rows <= 16:
        return tiling._replace(in_float16=is_8_bit)
    if is_8_bit:  # Triton would hold a query that was converted to float16 in registers, which 32 rows overflow.
        return tiling._replace(rows=64, splits_columns=True)
    if rows <= 32:
        return tiling._replace(rows=32)
    return tiling._replace(rows=64, splits_columns=True, stages=2, prefetches=True)


def _hopper_wide(tiling: Tiling, rows: int, operands: CacheAttention) -> Tiling:
    """Values of 512 that are not the keys. A taller tile gains more than it loses by computing the logits twice."""
    is_8_bit = operands.key_cache.itemsize == 1
    if rows > 64 and not is_8_bit and not tiling.extra_dim:
        return tiling._replace(rows=128, warps=8, value_dim=256, prefetches=True)
    return tiling._replace(rows=64, warps=8, splits_columns=True, stages=3 if is_8_bit else 2)


def _hopper_prefill(tiling: Tiling, call: Call[Attention], operands: CacheAttention) -> Tiling:
    """A program waits for its loads and its MMAs in turn. A second one in the SM, or a deeper pipeline, hides that.

    The choice ignores the number of sequences, so that a warm-up at each power of two of the tokens builds every tile.
    """
    tiling, is_8_bit = tiling._replace(rows=128, warps=8, stages=3), operands.key_cache.itemsize == 1
    is_narrow = tiling.widest <= 64
    if call.rows * call.problem.heads > 128 * call.device.sm_count:
        return tiling._replace(stages=3 if is_8_bit or is_narrow else 2, registers=128, programs_per_sm=2)
    if is_8_bit and not is_narrow:  # Each program widens its keys, so shorter tiles would repeat that work.
        return tiling._replace(keys=128)
    return tiling._replace(rows=64, warps=4, programs_per_sm=2)


def _padded(width: int) -> int:
    return max(next_power_of_two(width), _SMALLEST_DIM)
