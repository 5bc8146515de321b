"""The tiles of hopper/scaled_mm.cu: which fit, and which are likely to be fastest."""

from functools import cache
from itertools import product
from math import ceil, gcd
from typing import NamedTuple

from infiniops.backend import Call, Device, Gemm
from infiniops.ops.scaled_gemm import FP8_BLOCK, FP8_EXACT, INT8_ZERO_POINT
from infiniops.utils.arithmetic import ceil_div

PROMOTED = (FP8_EXACT, FP8_BLOCK)
"""The forms whose sums leave the tensor cores after each 128 columns."""

_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    cluster: int
    """How many blocks, one below the other, share their weights."""
    depth: int
    """A stage holds this many times 128 columns."""

    def parcel_row_bytes(self, out_size: int) -> int:
        return gcd(self.outputs * out_size, 128)

    def shared_bytes(self, form: str, out_size: int, stages: int) -> int:
        """The size of `SharedStorage`."""
        stage = 128 * self.depth * (self.tokens + self.outputs) + 16
        terms = 8 * self.outputs + 4 * self.tokens + 4 * (self.tokens + self.outputs) * (form == INT8_ZERO_POINT)
        terms += 64 * (self.tokens + self.outputs // gcd(self.outputs, 128)) * (form == FP8_BLOCK)
        return 1024 * ceil_div(stages * stage + 2 * self.tokens * self.parcel_row_bytes(out_size) + terms + 256, 1024)

    def rounds(self, call: Call[Gemm]) -> float:
        """The tiles that an SM takes on average, at the top of the batch's range and with even groups."""
        groups = min(call.problem.groups or 1, call.rows)
        down = groups * self.cluster * ceil_div(call.rows, groups * self.cluster * self.tokens)
        return down * ceil_div(call.problem.n, self.outputs) / call.device.sm_count

    def stages(self, form: str, out_size: int, device: Device) -> int:
        """As many as fit. A small tile leaves room for the next kernel, often a quantizer, to start beside it."""
        room = device.shared_memory - 2048 * (self.tokens <= 64)
        return sum(self.shared_bytes(form, out_size, stages) <= room for stages in range(1, 33))


@cache
def ranked_tilings(call: Call[Gemm], form: str) -> list[Tiling]:
    """Best first. Only the best few come with a second depth."""
    grouped = call.problem.grouped
    rows = max(call.problem.rows_per_group(call.rows), 16)
    heights = {min(rows, 128)} if grouped else {min(rows, 128), min(rows, 64), min(max(rows // 2, 32), rows, 64)}
    shapes = [
        _deepened(Tiling(tokens, outputs, cluster, depth=1), call.device, form)
        for tokens, outputs, cluster in product(sorted(heights), _WIDTHS, (1, 2))
        if cluster == 1 or (rows > tokens and not grouped)  # A cluster would pad each group to twice the height.
        if outputs <= 128 or rows > 64  # Bound by memory, which wants deep stages.
    ]
    ranked = sorted(shapes, key=lambda each: _cost(each, call, form))
    return [*ranked[:10], *(each._replace(depth=max(each.depth // 2, 1)) for each in ranked[:3] if each.depth > 1)]


def _cost(tiling: Tiling, call: Call[Gemm], form: str) -> float:
    """The rounds that the SMs need times a tile's work, and all the tiles' traffic from L2, which they share.

    The weights of the terms were fitted to an H100's times, on 40 shapes of weight at 32 to 4096 rows.
    """
    (tokens, outputs, cluster, depth), rounds = tiling, tiling.rounds(call)
    work: float = ceil_div(tokens, 64) * outputs
    if call.rows > 256 and form == FP8_BLOCK and outputs % 128:
        work *= 1.23  # It straddles blocks of scales.
    # A cluster waits for its other block at each stage, which matters less while both wait for memory.
    work += outputs + (53 if call.rows > 256 else 20) * (cluster - 1) / depth
    return ceil(rounds) * work + 1.23 * rounds * (tokens + outputs / cluster)


def _deepened(tiling: Tiling, device: Device, form: str) -> Tiling:
    """Deep stages read longer runs of each row and need fewer barriers, but too few stages leave the ring dry."""
    wanted = 3 if form in PROMOTED else 3 + tiling.cluster
    deeper = (tiling._replace(depth=depth) for depth in (8, 4, 2))
    return next((each for each in deeper if each.stages(form, 2, device) >= wanted), tiling)
