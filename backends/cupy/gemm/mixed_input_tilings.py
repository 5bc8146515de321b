"""The tilings of the multistage, wgmma, skinny and GEMV mixed-input kernels, with the heuristic's choice first."""

from typing import NamedTuple

import torch

from infiniops.backend import INT8_ACTIVATIONS, PLAIN, Call, Device, Gemm, Tunable
from infiniops.utils.arithmetic import ceil_div

from ..formats.weight_formats import KERNEL_FORMATS
from ..gemv.tiling import GemvTiling, beats_gemms, prepacked_tiling, serves_linear
from ..work_per_sm import tiles_per_sm
from .hopper import skinny
from .hopper.mixed_input import WgmmaTiling, ranked_tilings
from .multistage import Tiling, variations

AnyTiling = Tiling | WgmmaTiling | skinny.SkinnyTiling | GemvTiling


class Form(NamedTuple):
    """What the best tiling depends on besides the sizes."""

    gathering: bool = False
    """Whether the multistage kernel applies the act-order permutation itself."""
    int8: bool = False
    plain: bool = False
    float32: bool = False
    float16: bool = False
    """Only FP4 sets this, as its kernels differ between the two 16-bit dtypes."""
    scheme: str = "w4a16"

    @property
    def allows_wgmma(self) -> bool:
        return not (self.gathering or self.plain or self.float32)

    def __str__(self) -> str:
        """Return the form's name in tuning tables."""
        name = "w4a8" if self.int8 else "w4" if self.scheme == "w4a16" else self.scheme
        dtype = "_float32" * self.float32 + "_float16" * self.float16
        return name + "_act_order" * self.gathering + "_plain" * self.plain + dtype


def choose_tilings(call: Call[Gemm], rows: int, gathering: bool, scheme: str) -> list[AnyTiling]:
    """Return the tilings to build, of which the first runs. See `Tunable.choose_by_subrange`."""
    int8, float32 = call.options >= INT8_ACTIVATIONS, call.dtype == torch.float32
    float16 = call.dtype == torch.float16 and scheme in ("mxfp4", "nvfp4")
    form = Form(gathering, int8, call.layout == PLAIN, float32, float16, scheme)
    if not form.allows_wgmma:
        return [TILINGS.choose(call, form)]
    return [tiling for _, tiling in TILINGS.choose_by_subrange(call, form, rows)]


def multistage_tiling(call: Call[Gemm], bits: int) -> Tiling:
    if bits == 4:
        return _four_bit_tiling(call)
    tiles = tiles_per_sm(call)
    if call.rows <= 2 and call.problem.k > 768:  # With so few tokens, the traffic is that of scaled_mm.cu.
        return Tiling(call.rows, row_tiles=2 if tiles == 2 else 1, row_warps=1, k_warps=8, stages=4)
    return _for_bytes(_four_bit_tiling(call), call.device)


def _for_bytes(tiling: Tiling, device: Device) -> Tiling:
    """Adapt a tiling to 8-bit codes. If three of its stages no longer fit, shorter ones keep more loads in flight."""
    fits = 3 * tiling.stage_k * (tiling.outputs * 17 // 16 + 2 * tiling.tokens) <= device.shared_memory
    shorter = tiling._replace(k_warps=tiling.k_warps // 2, stages=tiling.stages + 2)
    return tiling if fits or shorter.threads < max(shorter.outputs, 128) else shorter


def _four_bit_tiling(call: Call[Gemm]) -> Tiling:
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


def _large_batch_tilings(call: Call[Gemm], form: Form) -> list[Tiling]:
    """Return the tilings that stand in for wgmma from 64 tokens on, in order of estimated cost.

    A warp has at least 32 outputs, and a block takes about an SM. Taller tiles dequantize each weight less often.
    """
    if call.rows < 64 or form.int8:
        return []
    n = call.problem.n
    tilings = [Tiling(32, 2, 2, 4, 3), Tiling(32, 3, 2, 4, 3), Tiling(64, 2, 2, 4, 3), Tiling(64, 2, 4, 2, 3)]
    tilings.append(Tiling(64, 2, 8, 1, 3))
    # MXFP4 in fp16 needs the registers for its partial sums. In 99 KB, 8-bit codes would leave room for two warps.
    cramped = KERNEL_FORMATS[form.scheme].bits == 8 and call.device.shared_memory < 128 * 1024
    if (form.scheme, call.dtype) != ("mxfp4", torch.float16) and not cramped:
        tilings += [Tiling(64, 3, 4, 2, 3), Tiling(128, 2, 8, 1, 3), Tiling(128, 2, 4, 1, 2)]

    def cost(tiling: Tiling) -> int:
        """The number of waves times one tile's work. The coefficients were fitted on an H100."""
        blocks = ceil_div(call.rows, tiling.tokens) * ceil_div(n, tiling.outputs)
        return ceil_div(blocks, call.device.sm_count) * (tiling.outputs * (tiling.tokens + 16) + 1300)

    return sorted((each for each in tilings if each.tokens <= call.rows), key=cost)


def _gathering_tiling(call: Call[Gemm]) -> Tiling:
    """With the fused gather every block holds all the tokens and reads the whole permutation, so blocks are wider."""
    tiles = tiles_per_sm(call)
    if tiles <= 5:
        k_warps = 16 if tiles <= 2 and call.problem.k >= 8192 else 8
        return Tiling(call.rows, row_tiles=tiles, row_warps=1, k_warps=k_warps, stages=3)
    return Tiling(call.rows, row_tiles=call.rows, row_warps=1, k_warps=4, stages=3)


def _candidates(call: Call[Gemm], form: Form) -> list[AnyTiling]:
    candidates = _gemm_candidates(call, form)
    if form.int8 or not form.allows_wgmma:
        return candidates
    if serves_linear(call, form.scheme):
        gemv = prepacked_tiling(call, form.scheme)
        gemvs = [gemv, gemv._replace(tokens_first=1 - gemv.tokens_first)]
        candidates = [*gemvs, *candidates] if beats_gemms(call, form.scheme) else [*candidates, *gemvs]
    if skinny.serves(call):
        tiling = skinny.choose_tiling(call)
        candidates = [tiling, *candidates] if skinny.beats_other_kernels(call, form.scheme) else [*candidates, tiling]
    return candidates


def _gemm_candidates(call: Call[Gemm], form: Form) -> list[AnyTiling]:
    if form.gathering:
        return [each for each in variations(_gathering_tiling(call)) if each.row_warps == 1]
    weight_format = KERNEL_FORMATS[form.scheme]
    multistage = variations(multistage_tiling(call, weight_format.bits))
    if not form.allows_wgmma:
        return [*multistage]
    if not call.device.has_wgmma:
        return [*dict.fromkeys([*_large_batch_tilings(call, form), *multistage])]
    (n, k, _), tiles = call.problem, tiles_per_sm(call)
    wgmma = ranked_tilings(call, 1 if form.int8 else 2, weight_format)
    if call.rows > 16:
        return [*wgmma]
    if call.rows == 16 and tiles > 8 and k > 512:
        return [*wgmma[:4], *multistage]
    # Split-K over a cluster of two blocks balances a small N better, and each block reads only half of the tokens.
    cluster_tiles = ceil_div(n, 16 * (call.device.sm_count // 2))
    split_k = [Tiling(call.rows, cluster_tiles, 1, k_warps, stages, cluster=2) for k_warps, stages in ((8, 3), (4, 4))]
    if weight_format.bits == 8:
        split_k = [_for_bytes(each, call.device) for each in split_k]
    if (call.rows >= 8 and cluster_tiles <= 3 and k >= 6144) or (cluster_tiles == 1 and k > 2048):
        return [*split_k, *multistage, *wgmma[:3]]
    return [*multistage, *split_k * (cluster_tiles <= 7), *wgmma[:3]]


TILINGS = Tunable("cupy.linear_w4", _candidates)
"""Tuning tables store this name, under which all the formats have their entries."""
