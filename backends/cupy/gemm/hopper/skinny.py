"""The launcher of hopper/skinny.cu, the mixed-input GEMM for up to 16 tokens, and its tile heuristic."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan, QuantizedWeight
from infiniops.utils.arithmetic import ceil_div

from ...formats.weight_formats import KERNEL_FORMATS, KernelFormat, kernel_format, weight_tensors, weight_views
from ...jit.arguments import dtype_of, view
from ...jit.kernel import Kernel
from ...jit.tensor_map import TensorMap
from ...work_per_sm import alone_on_sm, tiles_per_sm
from ..align_rows import with_aligned_rows
from ..multistage import WARP_K


class SkinnyTiling(NamedTuple):
    """The constants of warp_tiling.cuh."""

    tokens: int
    row_tiles: int
    row_warps: int
    k_warps: int
    blocks_per_sm: int = 1
    """A block takes this part of the shared memory for its stages. With 2, the next kernel's block can start early."""

    @property
    def tiles(self) -> int:
        return self.row_tiles * self.row_warps

    @property
    def stage_k(self) -> int:
        return self.k_warps * WARP_K

    def stage_bytes(self, weight_format: KernelFormat, parts: int) -> int:
        return parts * weight_format.tma_bytes(self.tiles // parts, self.stage_k) + 2 * self.tokens * self.stage_k

    def other_bytes(self) -> int:
        """Return the size of `SharedStorage` in skinny.cu without its stages, with room for its alignment."""
        return 4 * self.k_warps * self.tokens * (16 * self.tiles + 4) + 1536


_WARPS_BY_TILES = {
    1: (1, 1, 8),
    2: (2, 1, 8),
    3: (3, 1, 8),
    4: (2, 2, 4),
    5: (5, 1, 8),
    6: (3, 2, 4),
    8: (2, 4, 2),
    9: (3, 3, 4),
    10: (5, 2, 4),
    12: (3, 4, 2),
    14: (7, 2, 4),
    16: (2, 8, 1),
    18: (3, 6, 2),
}
"""By a block's tiles of 16 rows, its `row_tiles`, `row_warps` and `k_warps`."""


def serves(call: Call[Gemm]) -> bool:
    """TMA loads the tokens in boxes of 64 columns."""
    (n, k, _), is_16_bit = call.problem, call.dtype != torch.float32
    return call.device.has_wgmma and is_16_bit and call.rows <= 16 and k > 0 and k % 64 == 0 and 0 < n < 2**30


def beats_other_kernels(call: Call[Gemm], scheme: str) -> bool:
    """With few outputs, split-K fills more SMs. The GEMV divides a wide weight more evenly among them."""
    (n, k, _), tiles = call.problem, tiles_per_sm(call)
    if not serves(call) or call.rows < 4 or n <= 8 * call.device.sm_count:
        return False
    if KERNEL_FORMATS[scheme].bits == 8:
        return tiles == 2 or (call.rows == 16 and tiles <= 4)
    streams = _streams_narrow_tiles(call) and (call.rows == 16 or k <= 4096)
    return k <= 2048 or tiles <= 6 or tiles in (8, 10) or streams


def _streams_narrow_tiles(call: Call[Gemm]) -> bool:
    """Whether a block takes many narrow tiles in turn, whose stages read longer runs of DRAM than one wide tile's.

    Each tile has an epilogue, and past a K of 4096 loads the tokens again. That pays only if K is several whole
    stages.
    """
    return tiles_per_sm(call) > 6 and call.problem.k > 2048 and call.problem.k % 1024 == 0


def choose_tiling(call: Call[Gemm], gated: bool = False) -> SkinnyTiling:
    """Give each SM one tile, or the fewest whole waves of them. A gated tile has as many rows of up as of gate."""
    waves, k = ceil_div(tiles_per_sm(call), max(_WARPS_BY_TILES)), call.problem.k
    wanted, tokens = 2 if _streams_narrow_tiles(call) else ceil_div(tiles_per_sm(call), waves), max(call.rows, 8)
    tiles = min(each for each in _WARPS_BY_TILES if each >= wanted and not (gated and each % 2))
    # With a short K, shorter stages leave less to multiply once the last has arrived.
    warps = (1, 3, 4) if tiles == 3 and k <= 4096 else _WARPS_BY_TILES[tiles]
    brief = (tokens == 8 and tiles_per_sm(call) * k <= 11264) or (tiles == 16 and k <= 512)
    return SkinnyTiling(tokens, *warps, blocks_per_sm=2 if brief else 1)


def plan_gemm(
    plan: Plan,
    device: Device,
    tokens: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: SkinnyTiling,
    after_norm: bool = False,
) -> None:
    """Add the launch to a plan. The result is gated if `out` has half as many columns as the weight has rows."""
    (m, n), weight_format, parts = out.shape, kernel_format(weight), 1 if out.shape[1] == weight.shape[0] else 2
    # Small groups or 8-bit codes can make a wide tile's stages too large.
    if 2 * tiling.stage_bytes(weight_format, parts) + tiling.other_bytes() > device.shared_memory:
        tiling = SkinnyTiling(tiling.tokens, *_WARPS_BY_TILES[2])
    tokens, tiles, columns = with_aligned_rows(plan, device, tokens), tiling.tiles // parts, tiling.stage_k
    (codes, scales, zeros, _), groups = weight_tensors(weight), weight_format.stage_groups(columns)
    # A deeper prefetch would slow the previous kernel by as much as it saves. Only a norm leaves room for more of K.
    prefetched = 56 * 1024 // (parts * weight_format.tma_bytes(tiles, columns)) * columns
    prefetched = max(prefetched if after_norm else min(prefetched, tokens.shape[1] // 4), columns)
    unused = TensorMap(codes, None)
    # More stages would only delay the first. If all of K is three, they keep their tokens from tile to tile.
    most_stages = 3 if tokens.shape[1] == 3 * columns else max(2048 // columns, 4)
    _kernel(device, tiling, most_stages, weight_format, parts, tokens.dtype, dtype_of(bias, out.dtype)).plan(
        plan,
        min(ceil_div(n, 16 * tiles), device.sm_count),
        *(*weight_views(weight), out, *view(bias), m, n, tokens.shape[1], prefetched),
        maps=(
            TensorMap.of_column_boxes(tokens, columns),
            TensorMap.of_packed(codes, 128, tiles, columns * weight_format.bits // 256),
            *(unused if t is None else TensorMap.of_packed(t, 16, tiles, groups) for t in (scales, zeros)),
        ),
    )


@cache
def _kernel(
    device: Device,
    tiling: SkinnyTiling,
    most_stages: int,
    weight_format: KernelFormat,
    parts: int,
    token: torch.dtype,
    bias: torch.dtype,
) -> Kernel:
    stage = tiling.stage_bytes(weight_format, parts)
    room = (device.shared_memory + 1024) // tiling.blocks_per_sm - 1024  # CUDA reserves 1 KB for each block.
    stages = min(max((room - tiling.other_bytes()) // stage, 2), most_stages)
    shared_bytes = stages * stage + tiling.other_bytes()
    if tiling.blocks_per_sm == 1:
        shared_bytes = alone_on_sm(device, shared_bytes)
    return Kernel(
        *("gemm/hopper/skinny", device, 32 * tiling.row_warps * tiling.k_warps + 32, shared_bytes),
        **{field.upper(): value for field, value in tiling._asdict().items()},
        **weight_format.settings(),
        WARP_K=WARP_K,
        STAGES=stages,
        GATED=parts == 2,
        CLUSTER=1,
        MULTICAST=1,
        In=token,
        MmaAccumulator=torch.float32,
        Out=token,
        Bias=bias,
    )
