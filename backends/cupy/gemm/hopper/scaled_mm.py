"""The launcher of hopper/scaled_mm.cu, the persistent, warp-specialized int8 or fp8 GEMM."""

from functools import cache

import torch
from torch import Tensor

from infiniops.backend import Call, Gemm, Plan
from infiniops.ops.scaled_gemm import FP8_BLOCK, INT8, INT8_ZERO_POINT, ScaledGemm
from infiniops.utils.arithmetic import EXACT_INT32_TERMS, ceil_div
from infiniops.utils.checks import FP8

from ...jit.arguments import view
from ...jit.kernel import Kernel
from ...jit.tensor_map import TensorMap
from .tiling import PROMOTED, Tiling
from .wgmma import wgmma


def supports(gemm: ScaledGemm) -> bool:
    """Whether the kernel accepts this GEMM, once its operands have aligned rows."""
    (m, k), n = gemm.tokens.shape, gemm.weights.shape[-2]
    exact = gemm.tokens.dtype != torch.int8 or k <= EXACT_INT32_TERMS
    return exact and gemm.weights.numel() > 0 and max(m, n) < 2**30


def plan_gemm(
    plan: Plan, choices: list[tuple[Call[Gemm], Tiling]], gemm: ScaledGemm, out: Tensor, weight_sums: Tensor | None
) -> None:
    """Build the kernel of every choice, and add a launch of the first to the plan."""
    (m, k), n, size = gemm.tokens.shape, out.shape[1], out.element_size()
    aligned = TensorMap.can_write(out)
    dtypes = out.dtype, (out if gemm.bias is None else gemm.bias).dtype, getattr(gemm.sizes, "dtype", None)
    kernel, *_ = [_kernel(*choice, gemm.form, *dtypes, aligned) for choice in choices]
    call, tiling = choices[0]
    clusters = (ceil_div(m, tiling.cluster * tiling.tokens) + gemm.groups) * ceil_div(n, tiling.outputs)
    kernel.plan(
        plan,
        tiling.cluster * min(clusters, call.device.sm_count // tiling.cluster),
        *(*view(gemm.token_scales, 2), *view(gemm.weight_scales, 3), *view(gemm.zero_points), *view(weight_sums)),
        *(*view(gemm.bias), out, out.stride(0), *view(gemm.sizes), gemm.groups, m, n, k),
        maps=(
            TensorMap.of_operand(gemm.tokens, tiling.tokens),
            TensorMap.of_operand(gemm.tokens, m % tiling.tokens or 1),
            TensorMap.of_operand(gemm.weights, tiling.outputs // tiling.cluster),
            TensorMap.of_result(out, 16, tiling.subtile_row_bytes(size) // size),
        ),
    )


@cache
def _kernel(
    call: Call[Gemm],
    tiling: Tiling,
    form: str,
    out: torch.dtype,
    bias: torch.dtype,
    size: torch.dtype | None,
    aligned: bool,
) -> Kernel:
    stages, integer = tiling.stages(form, out.itemsize, call.device), form in (INT8, INT8_ZERO_POINT)
    # Beside the accumulators, the registers have room either for half as many partial sums that await promotion, or for
    # a deferred epilogue's 16-bit results.
    wgmma_n = tiling.outputs // 2 if form in PROMOTED and tiling.outputs > 128 else tiling.outputs
    return Kernel(
        "gemm/hopper/scaled_mm",
        call.device,
        128 * (ceil_div(tiling.tokens, 64) + 1),
        tiling.shared_bytes(form, out.itemsize, stages),
        tiling.cluster,
        **{field.upper(): value for field, value in tiling._asdict().items()},
        MULTICAST=tiling.cluster,
        STAGES=stages,
        WGMMA=wgmma(torch.int8 if integer else FP8, wgmma_n),
        WGMMA_N=wgmma_n,
        Accumulator=torch.int32 if integer else torch.float32,
        Out=out,
        Bias=bias,
        Size=size or torch.int32,
        PROMOTED=int(form in PROMOTED),
        DEFERRED_EPILOGUE=int(tiling.waves(call) > 1 and form not in PROMOTED and out.itemsize == 2),
        BLOCK_SCALES=int(form == FP8_BLOCK),
        ZERO_POINTS=int(form == INT8_ZERO_POINT),
        SWAP_AB=0,
        GROUPED=int(size is not None),
        OUT_ALIGNED=int(aligned),
    )
