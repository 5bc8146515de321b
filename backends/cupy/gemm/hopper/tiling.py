"""The tile heuristic of hopper/scaled_mm.cu: which tilings fit, and which are likely to be fastest."""

from functools import cache
from itertools import product
from math import ceil, gcd
from typing import NamedTuple

from infiniops.backend import Call, Device, Gemm
from infiniops.ops.scaled_gemm import FP8_BLOCK, FP8_EXACT, INT8_ZERO_POINT
from infiniops.utils.arithmetic import ceil_div

PROMOTED = (FP8_EXACT, FP8_BLOCK)
"""The forms with two-level accumulation: each 128 columns' partial sum is promoted to float32."""

_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    cluster: int
    """How many blocks, adjacent along M, receive one TMA multicast of the weights."""
    depth: int
    """A pipeline stage holds this many times 128 columns."""

    def subtile_row_bytes(self, out_size: int) -> int:
        return gcd(self.outputs * out_size, 128)

    def shared_bytes(self, form: str, out_size: int, stages: int) -> int:
        """Return the size of `SharedStorage` in scaled_mm_storage.cuh."""
        stage = 128 * self.depth * (self.tokens + self.outputs) + 16
        epilogue_inputs = 8 * self.outputs + 4 * self.tokens
        epilogue_inputs += 4 * (self.tokens + self.outputs) * (form == INT8_ZERO_POINT)
        block_scales = 64 * (self.tokens + self.outputs // gcd(self.outputs, 128)) * (form == FP8_BLOCK)
        staging = 2 * self.tokens * self.subtile_row_bytes(out_size)
        return 1024 * ceil_div(stages * stage + staging + epilogue_inputs + block_scales + 256, 1024)

    def waves(self, call: Call[Gemm]) -> float:
        """Return the average number of tiles for each SM, at the top of the batch's range and with equal groups."""
        groups = min(call.problem.groups or 1, call.rows)
        m_tiles = groups * self.cluster * ceil_div(call.rows, groups * self.cluster * self.tokens)
        return m_tiles * ceil_div(call.problem.n, self.outputs) / call.device.sm_count

    def stages(self, form: str, out_size: int, device: Device) -> int:
        """Return the most pipeline stages that fit in shared memory.

        A small tile leaves room for the next kernel, often a quantizer, to start beside it under PDL.
        """
        room = device.shared_memory - 2048 * (self.tokens <= 64)
        return sum(self.shared_bytes(form, out_size, stages) <= room for stages in range(1, 33))


@cache
def ranked_tilings(call: Call[Gemm], form: str) -> list[Tiling]:
    """Return the candidate tilings, in order of estimated cost. The best few also come with half their depth."""
    grouped = call.problem.grouped
    rows = max(call.problem.rows_per_group(call.rows), 16)
    heights = {min(rows, 128)} if grouped else {min(rows, 128), min(rows, 64), min(max(rows // 2, 32), rows, 64)}
    shapes = [
        _deepened(Tiling(tokens, outputs, cluster, depth=1), call.device, form)
        for tokens, outputs, cluster in product(sorted(heights), _WIDTHS, (1, 2))
        if cluster == 1 or (rows > tokens and not grouped)  # A cluster would pad each group to twice the height.
        if outputs <= 128 or rows > 64  # A small batch is memory-bound, and needs the room for deep stages.
    ]
    ranked = sorted(shapes, key=lambda each: _cost(each, call, form))
    return [*ranked[:10], *(each._replace(depth=max(each.depth // 2, 1)) for each in ranked[:3] if each.depth > 1)]


def _cost(tiling: Tiling, call: Call[Gemm], form: str) -> float:
    """Estimate the cost as the number of waves times one tile's work, plus all the tiles' traffic from L2.

    The coefficients were fitted to an H100's times, on 40 shapes of weight at 32 to 4096 rows.
    """
    (tokens, outputs, cluster, depth), waves = tiling, tiling.waves(call)
    work: float = ceil_div(tokens, 64) * outputs
    if call.rows > 256 and form == FP8_BLOCK and outputs % 128:
        work *= 1.23  # The tile straddles two blocks of scales.
    work += outputs + (53 if call.rows > 256 else 20) * (cluster - 1) / depth
    return ceil(waves) * work + 1.23 * waves * (tokens + outputs / cluster)


def _deepened(tiling: Tiling, device: Device, form: str) -> Tiling:
    """Deep stages read more contiguous bytes and need fewer barriers, but with too few stages the pipeline stalls."""
    wanted = 3 if form in PROMOTED else 3 + tiling.cluster
    deeper = (tiling._replace(depth=depth) for depth in (8, 4, 2))
    return next((each for each in deeper if each.stages(form, 2, device) >= wanted), tiling)
