"""The launcher of the int8 and fp8 GEMMs, which chooses between Hopper's wgmma GEMM and the multistage GEMM.

The multistage kernel, gemm/scaled_mm.cu, accepts any operands and is launched from here.
"""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call, Device, Gemm, Plan, Tunable
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.scaled_gemm import FP8_BLOCK, INT8, INT8_ZERO_POINT, ScaledGemm
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.utils.arithmetic import EXACT_INT32_TERMS

from ..jit.arguments import copy_bytes, tile_bytes, view
from ..work_per_sm import tiles_per_sm
from .align_rows import aligned_buffer, has_aligned_rows, with_aligned_rows
from .hopper import scaled_mm as hopper
from .hopper.chunks import WHOLE, copy_pays, needs_aligned_copy, split_into_chunks
from .hopper.tiling import Tiling as HopperTiling
from .hopper.tiling import ranked_tilings
from .multistage import MultistageGemm, Tiling, variations

EitherTiling = Tiling | HopperTiling


def scaled_mm(
    plan: Plan, call: Call[Gemm], operands: ScaledMM | GroupedScaledMM, out: Tensor, tiling: EitherTiling | None = None
) -> None:
    gemm = ScaledGemm.of(operands)
    choices = [(call, tiling)] if tiling else TILINGS.choose_by_subrange(call, gemm.form, len(out))
    chosen, wgmma = choices[0][1], [(subrange, each) for subrange, each in choices if isinstance(each, HopperTiling)]
    if call.device.has_wgmma and needs_aligned_copy(gemm):
        wgmma = wgmma or [(call, ranked_tilings(call, gemm.form)[0])]
    elif wgmma and not copy_pays(call, gemm):
        wgmma = []
    if wgmma and hopper.supports(gemm) and (chunks := split_into_chunks(call, gemm)):
        gemms = [(gemm, out)] if chunks == [WHOLE] else [(gemm.chunk(*each), out[each]) for each in chunks]
        _plan_wgmma(plan, call, wgmma, gemms)
    else:
        multistage = chosen if isinstance(chosen, Tiling) else _multistage_tiling(call)
        _plan_multistage(plan, call.device, gemm, out, multistage)


def _plan_wgmma(
    plan: Plan,
    call: Call[Gemm],
    choices: list[tuple[Call[Gemm], HopperTiling]],
    chunks: list[tuple[ScaledGemm, Tensor]],
) -> None:
    """The chunks run in order, so they share the buffers for their copies. The first chunk is the largest."""
    first = chunks[0][0]
    weight_buffer, token_buffer = (
        None if has_aligned_rows(each) else aligned_buffer(plan, each) for each in (first.weights, first.tokens)
    )
    for gemm, out in chunks:
        weights = with_aligned_rows(plan, call.device, gemm.weights, weight_buffer)
        gemm = gemm._replace(weights=weights, tokens=with_aligned_rows(plan, call.device, gemm.tokens, token_buffer))
        hopper.plan_gemm(plan, choices, gemm, out, _weight_sums(plan, call, gemm))


def _candidates(call: Call[Gemm], form: str) -> list[EitherTiling]:
    multistage = variations(_multistage_tiling(call))
    if not call.device.has_wgmma:
        return [*multistage]
    if call.rows > 32 or call.problem.grouped:
        return [*ranked_tilings(call, form)]
    # The multistage kernel starts sooner, but each of its many small blocks reads all the tokens, which pays only when
    # K is long.
    few_blocks = call.rows <= 16 and tiles_per_sm(call) <= 2
    few_tokens = call.rows <= (4 if form == FP8_BLOCK else 8) and (call.problem.k > 1024 or _is_wide_and_short(call))
    wgmma = ranked_tilings(call, form)[:4]
    return [*multistage, *wgmma] if few_blocks or few_tokens or form == INT8_ZERO_POINT else [*wgmma, *multistage]


TILINGS = Tunable("cupy.scaled_mm", _candidates)


def _is_wide_and_short(call: Call[Gemm]) -> bool:
    return tiles_per_sm(call) >= 5 and call.problem.k <= 768


def _multistage_tiling(call: Call[Gemm]) -> Tiling:
    tokens, tiles, k = call.problem.rows_per_group(call.rows), tiles_per_sm(call), call.problem.k
    if tokens <= 8 and _is_wide_and_short(call):
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=2, stages=3)
    if tokens <= 2:
        return Tiling(tokens, row_tiles=2 if tiles == 2 else 1, row_warps=1, k_warps=8, stages=4)
    if tokens <= 8 and tiles == 4 and k < 6144:
        return Tiling(tokens, row_tiles=2, row_warps=2, k_warps=4, stages=4)
    if tokens <= 8:
        return Tiling(tokens, row_tiles=1, row_warps=1, k_warps=8, stages=4 if tiles in (1, 2, 4) else 3)
    if tokens == 16:
        return Tiling(16, row_tiles=3 if tiles == 3 else 1, row_warps=1, k_warps=8, stages=3)
    if tokens == 32:
        return Tiling(32, row_tiles=min(tiles, 2), row_warps=1, k_warps=8 if tiles <= 2 else 4, stages=3)
    if tokens == 64 and tiles <= 3:
        return Tiling(64, row_tiles=tiles, row_warps=1, k_warps=4, stages=4)
    return Tiling(64, row_tiles=2, row_warps=2, k_warps=2, stages=3)


def _weight_sums(plan: Plan, call: Call[Gemm], gemm: ScaledGemm) -> Tensor | None:
    """Plan the weights' row sums, which zero points multiply, as a GEMM with a token of ones. They are exact."""
    if gemm.zero_points is None:
        return None
    (n, k), one = gemm.weights.shape, gemm.token_scales.new_ones(1)
    ones = ScaledGemm(gemm.tokens.new_ones(1, k), gemm.weights, one, one.expand(n))
    sums = plan.workspace(one.new_empty(1, n))
    _plan_multistage(plan, call.device, ones, sums, _multistage_tiling(call._replace(rows=1)))
    return sums[0]


def _plan_multistage(plan: Plan, device: Device, gemm: ScaledGemm, out: Tensor, tiling: Tiling) -> None:
    tokens, weights, k = gemm.tokens, gemm.weights, gemm.tokens.shape[1]
    dtypes = out.dtype, (out if gemm.bias is None else gemm.bias).dtype, getattr(gemm.sizes, "dtype", None)
    copies = copy_bytes(tokens), copy_bytes(weights)
    kernel = _kernel(device, tiling, gemm.form, k > EXACT_INT32_TERMS, *dtypes, *copies)
    scales = *view(gemm.token_scales, 2), *view(gemm.weight_scales, 3), *view(gemm.zero_points)
    operands = *view(tokens), *view(weights, 3), *scales, *view(gemm.sizes), gemm.groups
    kernel.plan(plan, operands, out, gemm.bias, k, gemm.groups)


@cache
def _kernel(
    device: Device,
    tiling: Tiling,
    form: str,
    long_k: bool,
    out: torch.dtype,
    bias: torch.dtype,
    size: torch.dtype | None,
    token_copy: int,
    weight_copy: int,
) -> MultistageGemm:
    integer = form in (INT8, INT8_ZERO_POINT)
    mma_accumulator = torch.int32 if integer else torch.float32
    promoted = form in (INT8_ZERO_POINT, FP8_BLOCK) or (integer and long_k)
    return MultistageGemm(
        "gemm/scaled_mm",
        device,
        tiling,
        lambda tiling: tiling.storage_bytes(tile_bytes(tiling.outputs + tiling.tokens, tiling.stage_k)),
        Code=torch.int8 if integer else torch.float8_e4m3fn,
        MmaAccumulator=mma_accumulator,
        Accumulator=torch.float32 if promoted else mma_accumulator,
        Out=out,
        Bias=bias,
        Size=size or torch.int32,
        PROMOTED=int(promoted),
        BLOCK_SCALES=int(form == FP8_BLOCK),
        ZERO_POINTS=int(form == INT8_ZERO_POINT),
        GROUPED=int(size is not None),
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
