"""Chooses between the two kernels for 8-bit products, and launches scaled_mm.cu, the one that takes anything."""

from functools import cache, partial

import torch
from torch import Tensor

from infiniops.backend import Call
from infiniops.backend.tuning import Tunable
from infiniops.device import Device
from infiniops.ops.grouped_scaled_mm import GroupedScaledMM
from infiniops.ops.scaled_gemm import FP8_BLOCK, INT8, INT8_ZERO_POINT, Stack
from infiniops.ops.scaled_mm import ScaledMM
from infiniops.utils.arithmetic import EXACT_INT32_TERMS, rows_per_group

from ..jit.kernel import copy_bytes, tile_bytes, view
from .hopper import scaled_mm as hopper
from .hopper.align_rows import with_aligned_rows
from .hopper.chunks import WHOLE, Slab, crawls_uncopied, plan_slabs
from .hopper.tiling import Tiling as HopperTiling
from .hopper.tiling import ranked_tilings
from .multistage import Product, Tiling, tiles_per_sm, variations

EitherTiling = Tiling | HopperTiling


def scaled_mm(
    call: Call, operands: ScaledMM | GroupedScaledMM, out: Tensor, tiling: EitherTiling | None = None
) -> None:
    stack = Stack.of(operands)
    choices = [(call, tiling)] if tiling else TILINGS.choose_finely(call, stack.form, len(out))
    chosen, wgmma = choices[0][1], [(part, each) for part, each in choices if isinstance(each, HopperTiling)]
    if not wgmma and call.device.has_wgmma and crawls_uncopied(stack):
        wgmma = [(call, ranked_tilings(call, stack.form)[0])]
    slabs = plan_slabs(call, stack) if wgmma and hopper.serves(stack) else []
    if not slabs:
        _launch(call.device, stack, out, chosen if isinstance(chosen, Tiling) else _general_tiling(call))
    for slab in slabs:
        _launch_slab(call, wgmma, stack, out, slab)


def _launch_slab(call: Call, choices: list[tuple[Call, HopperTiling]], stack: Stack, out: Tensor, slab: Slab) -> None:
    if slab is not WHOLE:
        stack, out = stack.part(*slab), out[slab]
    aligned = partial(with_aligned_rows, call.device, shown=slab is WHOLE)
    stack = stack._replace(weights=aligned(stack.weights), tokens=aligned(stack.tokens))
    hopper.launch(choices, stack, out, _weight_sums(call, stack))


def _candidates(call: Call, form: str) -> list[EitherTiling]:
    general = variations(_general_tiling(call))
    if not call.device.has_wgmma:
        return [*general]
    if call.rows > 32 or len(call.sizes) == 3:
        return [*ranked_tilings(call, form)]
    # The general kernel starts sooner, but its many small blocks each read all the tokens, and need a long K to pay.
    few_blocks = call.rows <= 16 and tiles_per_sm(call) <= 2
    few_tokens = call.rows <= (4 if form == FP8_BLOCK else 8) and (call.sizes[1] > 1024 or _is_wide_and_short(call))
    wgmma = ranked_tilings(call, form)[:4]
    return [*general, *wgmma] if few_blocks or few_tokens or form == INT8_ZERO_POINT else [*wgmma, *general]


TILINGS = Tunable("cupy.scaled_mm", _candidates)


def _is_wide_and_short(call: Call) -> bool:
    return tiles_per_sm(call) >= 5 and call.sizes[1] <= 768


def _general_tiling(call: Call) -> Tiling:
    tokens, tiles, k = rows_per_group(call), tiles_per_sm(call), call.sizes[1]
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


def _weight_sums(call: Call, stack: Stack) -> Tensor | None:
    """What zero points multiply: the weights' product with a token of ones. float32 holds it exactly."""
    if stack.zero_points is None:
        return None
    (n, k), one = stack.weights.shape, stack.token_scales.new_ones(1)
    ones, sums = Stack(stack.tokens.new_ones(1, k), stack.weights, one, one.expand(n)), one.new_empty(1, n)
    _launch(call.device, ones, sums, _general_tiling(call._replace(rows=1)))
    return sums[0]


def _launch(device: Device, stack: Stack, out: Tensor, tiling: Tiling) -> None:
    tokens, weights, k = stack.tokens, stack.weights, stack.tokens.shape[1]
    dtypes = out.dtype, (out if stack.bias is None else stack.bias).dtype, getattr(stack.sizes, "dtype", None)
    copies = copy_bytes(tokens), copy_bytes(weights)
    product = _product(device, tiling, stack.form, k > EXACT_INT32_TERMS, *dtypes, *copies)
    scales = *view(stack.token_scales, 2), *view(stack.weight_scales, 3), *view(stack.zero_points)
    operands = *view(tokens), *view(weights, 3), *scales, *view(stack.sizes), stack.groups
    product.launch(operands, out, stack.bias, k, stack.groups)


@cache
def _product(
    device: Device,
    tiling: Tiling,
    form: str,
    long: bool,
    out: torch.dtype,
    bias: torch.dtype,
    size: torch.dtype | None,
    token_copy: int,
    weight_copy: int,
) -> Product:
    integer = form in (INT8, INT8_ZERO_POINT)
    sums = torch.int32 if integer else torch.float32
    adjusted = form in (INT8_ZERO_POINT, FP8_BLOCK) or (integer and long)
    return Product(
        "scaled_mm",
        device,
        tiling,
        lambda tiling: tiling.workspace_bytes(tile_bytes(tiling.outputs + tiling.tokens, tiling.stage_k)),
        Code=torch.int8 if integer else torch.float8_e4m3fn,
        Partial=sums,
        Total=torch.float32 if adjusted else sums,
        Out=out,
        Bias=bias,
        Size=size or torch.int32,
        ADJUSTED=int(adjusted),
        BLOCK_SCALES=int(form == FP8_BLOCK),
        ZERO_POINTS=int(form == INT8_ZERO_POINT),
        GROUPED=int(size is not None),
        TOKEN_COPY_BYTES=token_copy,
        WEIGHT_COPY_BYTES=weight_copy,
    )
