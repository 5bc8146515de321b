"""The candidate tilings of the multistage and wgmma GEMMs for 4-bit weights, with the heuristic's choice first."""

from typing import NamedTuple

import torch

from infiniops.backend import INT8_ACTIVATIONS, PLAIN, Call, Gemm, Tunable
from infiniops.utils.arithmetic import ceil_div

from .hopper.linear_w4 import W4Tiling, ranked_tilings
from .multistage import Tiling, tiles_per_sm, variations


class Form(NamedTuple):
    """What the best tiling depends on besides the sizes."""

    gathering: bool = False
    """Whether the multistage kernel applies the act-order permutation itself."""
    int8: bool = False
    plain: bool = False
    float32: bool = False

    @property
    def allows_wgmma(self) -> bool:
        return not (self.gathering or self.plain or self.float32)

    def __str__(self) -> str:
        """Return the form's name in tuning tables."""
        name = "w4_act_order" if self.gathering else "w4a8" if self.int8 else "w4"
        return name + "_plain" * self.plain + "_float32" * self.float32


def choose_tilings(call: Call[Gemm], rows: int, gathering: bool) -> list[Tiling | W4Tiling]:
    """Return the tilings to build, of which the first runs. See `Tunable.choose_by_subrange`."""
    form = Form(gathering, call.options >= INT8_ACTIVATIONS, call.layout == PLAIN, call.dtype == torch.float32)
    if not form.allows_wgmma:
        return [TILINGS.choose(call, form)]
    return [tiling for _, tiling in TILINGS.choose_by_subrange(call, form, rows)]


def multistage_tiling(call: Call[Gemm]) -> Tiling:
    tokens, tiles, k = call.rows, tiles_per_sm(call), call.problem.k
    if tokens <= 8 and k <= 512 and tiles >= 4:
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=2, stages=4)
    if tokens <= 16 and tiles == 5 and k > 2048:
        return Tiling(tokens, row_tiles=5, row_warps=1, k_warps=8, stages=3)
    if tokens in (4, 8) and tiles in (5, 6):
        return Tiling(tokens, row_tiles=1, row_warps=2, k_warps=2, stages=4)
    if tokens <= 16 and tiles in (5, 6):
        return Tiling(tokens, row_tiles=2, row_warps=1, k_warps=4, stages=3)
    if tokens == 8 and tiles == 3:
        return Tiling(8, row_tiles=1, row_warps=1, k_warps=8, stages=3)
    if tokens <= 2 and tiles <= 2:
        long = k >= 8192
        return Tiling(tokens, row_tiles=1, row_warps=1, k_warps=16 if tiles == 1 or long else 8, stages=4 - long)
    if tokens <= 2 or (tokens == 4 and tiles >= 3):
        return Tiling(tokens, row_tiles=1, row_warps=1, k_warps=4, stages=4 if tiles <= 4 and tokens <= 2 else 3)
    if tokens <= 8:
        return Tiling(tokens, min(tiles, 2), row_warps=1, k_warps=8 if tiles <= 2 else 4, stages=4 if tiles <= 2 else 3)
    if tokens <= 32 and tiles <= 3:
        return Tiling(tokens, row_tiles=tiles, row_warps=1, k_warps=8, stages=3)
    if tokens == 16 and tiles <= 8:
        return Tiling(16, row_tiles=2 if tiles == 4 else 4, row_warps=2, k_warps=4, stages=4 if tiles == 4 else 3)
    if tokens <= 32:
        return Tiling(tokens, row_tiles=2, row_warps=4, k_warps=2, stages=2 if tokens == 16 else 3)
    if tokens == 64 and tiles <= 2:
        return Tiling(64, row_tiles=1, row_warps=2, k_warps=4, stages=3)
    return Tiling(64, row_tiles=2, row_warps=2, k_warps=2, stages=2)


def _gathering_tiling(call: Call[Gemm]) -> Tiling:
    """With the fused gather every block holds all the tokens and reads the whole permutation, so blocks are wider."""
    tiles = tiles_per_sm(call)
    if tiles <= 5:
        k_warps = 16 if tiles <= 2 and call.problem.k >= 8192 else 8
        return Tiling(call.rows, row_tiles=tiles, row_warps=1, k_warps=k_warps, stages=3)
    return Tiling(call.rows, row_tiles=call.rows, row_warps=1, k_warps=4, stages=3)


def _candidates(call: Call[Gemm], form: Form) -> list[Tiling | W4Tiling]:
    if form.gathering:
        return [each for each in variations(_gathering_tiling(call)) if each.row_warps == 1]
    multistage = variations(multistage_tiling(call))
    if not call.device.has_wgmma or not form.allows_wgmma:
        return [*multistage]
    (n, k, _), tiles, wgmma = call.problem, tiles_per_sm(call), ranked_tilings(call, 1 if form.int8 else 2)
    if call.rows > 16:
        return [*wgmma]
    if call.rows == 16 and tiles > 8 and k > 512:
        return [*wgmma[:4], *multistage]
    # Split-K over a cluster of two blocks balances a small N better, and each block reads only half of the tokens.
    cluster_tiles = ceil_div(n, 16 * (call.device.sm_count // 2))
    split_k = [Tiling(call.rows, cluster_tiles, 1, k_warps, stages, cluster=2) for k_warps, stages in ((8, 3), (4, 4))]
    if (call.rows >= 8 and cluster_tiles <= 3 and k >= 6144) or (cluster_tiles == 1 and k > 2048):
        return [*split_k, *multistage, *wgmma[:3]]
    return [*multistage, *split_k * (cluster_tiles <= 7), *wgmma[:3]]


TILINGS = Tunable("cupy.linear_w4", _candidates)
