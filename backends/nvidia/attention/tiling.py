"""The tiles of the attention kernel. A row is one head of one query token."""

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
    finish_steps: bool = False
    """Whether a step's last `wgmma` ends before the next step's first begins, which frees the weights' registers.

    A compiler that runs out of registers there waits after every single `wgmma` instruction.
    """

    def decode_splits(self, device: Device, programs: int, capacity: int) -> tuple[int, int]:
        """The splits that fill the GPU, and the most to launch for sequences of up to `capacity` keys.

        The first number alone sizes the scratch, so that it does not grow with the context. The kernels pack their
        states at its start. Past 16 splits, those that stay empty cost time.
        """
        return self.programs_per_sm * device.sm_count // programs, max(ceil_div(capacity, self.keys), 16)

    def prefill_splits(self, device: Device, programs: int) -> int:
        """The splits that fill the GPU. Where two are just too many, three fill it twice."""
        room = self.programs_per_sm * device.sm_count
        return max(room // programs, 3 if 3 * programs <= 2 * room else 1)

    def shortest_split(self, programs: int) -> int:
        """The fewest keys that a prefill gives a split. The more programs there are, the more their states cost."""
        return max(programs * self.rows // 32, self.keys)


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
    if isinstance(operands, AttentionDecode):
        tiling = tiling._replace(stages=2, programs_per_sm=4)
        if widest > 128 or itemsize == 4 or device.vendor != "nvidia":
            return tiling
        keys = 128 if widest == 64 else keys
        return tiling._replace(keys=keys, registers=128, in_float16=operands.key_cache.itemsize == 1)
    if itemsize == 4 or device.vendor != "nvidia":
        return tiling._replace(rows=64 if widest <= 128 else 32)
    paged = operands.block_table is not None
    tiling = tiling._replace(stages=_stages(2, paged))
    if widest > 256:
        return tiling._replace(rows=32, warps=8)
    if device.has_wgmma and widest <= 128:
        return _hopper_prefill(tiling, call, operands)
    if device.has_wgmma and not extra_dim:
        return tiling._replace(rows=128, warps=8, keys=keys * operands.key_cache.itemsize)
    # Each warp keeps its own rows as long as the tile of results is no wider than it is tall.
    return tiling._replace(rows=128, warps=8, value_dim=min(value_dim, 128))


def _hopper_prefill(tiling: Tiling, call: Call[Attention], operands: CacheAttention) -> Tiling:
    """A program waits for its loads and its MMAs in turn. A second one in the SM, or a taller tile, hides that.

    The choice ignores the number of sequences, so that a warm-up at each power of two of the tokens builds every tile.
    """
    tiles_per_sm = call.rows * call.problem.heads / 128 / call.device.sm_count
    deep = tiling._replace(rows=128, warps=8, stages=_stages(3, operands.block_table is not None))
    two_programs = tiling._replace(rows=128, warps=8, registers=128, programs_per_sm=2, finish_steps=True)
    if operands.key_cache.itemsize == 1:
        return two_programs
    if tiles_per_sm <= 1:
        return deep
    if max(tiling.head_dim, tiling.value_dim) <= 64:
        return two_programs._replace(stages=deep.stages)
    return deep._replace(rows=256) if tiles_per_sm > 16 else two_programs


def _stages(buffers: int, paged: bool) -> int:
    """Page ids are loaded before their keys, and Triton shares the stages between those two loads."""
    return 2 * buffers - 1 if paged else buffers


def _padded(width: int) -> int:
    return max(next_power_of_two(width), _SMALLEST_DIM)
