"""The launcher of the kernels that are built on gemv.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from infiniops.backend import Call, Gemm, Plan, QuantizedWeight
from infiniops.formats.casts import LARGEST_CODE, SMALLEST_SCALE

from ..formats.weight_formats import kernel_format, weight_views
from ..jit.arguments import copy_bytes, dtype_of, view
from ..jit.compiler import Setting
from ..jit.kernel import Field, cached_kernel
from ..work_per_sm import alone_on_sm
from .tiling import GemvTiling, prepacked_kernel


class Norm(NamedTuple):
    """The fused residual add and RMSNorm. `total` is an output."""

    addend: Tensor
    weight: Tensor
    eps: float
    total: Tensor


class GemvWeights(NamedTuple):
    """What the frame needs to know of an `Operands` of gemv.cuh."""

    kernel: str
    tiling: GemvTiling
    rows: int
    fields: tuple[Field, ...]
    settings: dict[str, Setting]
    stage_bytes: int
    token_bytes: int
    largest_code: float = 1


def prepacked_weights(call: Call[Gemm], weight: QuantizedWeight, tiling: GemvTiling) -> GemvWeights:
    """Describe a weight in the layout of fragment_layout.py."""
    (n, k), found, kernel = weight.shape, kernel_format(weight), prepacked_kernel(call, weight.scheme)
    stage_bytes = found.tma_bytes(1, tiling.stage_k)
    token_bytes = {
        "int4": 3 * (k + 16) + 16 * k // min(found.group_width & -found.group_width, 128),
        "fp4": 2 * k + k // 64 + 2 * tiling.warp_k + 32,
        "mixed_input": 2 * k + 16,
    }
    return GemvWeights(kernel, tiling, n, weight_views(weight), found.settings(), stage_bytes, token_bytes[kernel])


def row_major_weights(codes: Tensor, scales: Tensor | None, tiling: GemvTiling) -> GemvWeights:
    """Describe int8 or fp8 codes with a scale for each output, or 16-bit weights with none."""
    (n, k), code = codes.shape, codes.dtype
    fields = *view(_aligned(codes)), *view(scales)
    settings: dict[str, Setting] = {
        "Code": code,
        "MmaAccumulator": torch.int32 if code == torch.int8 else torch.float32,
    }
    sizes = 16 * (tiling.stage_k * code.itemsize + 16), k * code.itemsize + 16
    return GemvWeights("row_major", tiling, n, fields, settings, *sizes, LARGEST_CODE.get(code, 1))


def plan_gemv(
    plan: Plan, call: Call[Gemm], x: Tensor, weights: GemvWeights, bias: Tensor | None, out: Tensor, norm: Norm | None
) -> None:
    """Add the launch to a plan. The result is gated if `out` has half as many columns as the weight has rows."""
    (m, k), n, device, tiling = x.shape, out.shape[1], call.device, weights.tiling
    addend, norm_weight = (_aligned(norm.addend), _aligned(norm.weight)) if norm else (None, None)
    resident = call.rows * (weights.token_bytes + 128 * tiling.warps) + 1536
    stages = min(tiling.stages, (device.shared_memory - resident) // weights.stage_bytes)
    shared_bytes = alone_on_sm(device, stages * weights.stage_bytes + resident)
    epilogue_warps = 1 if call.rows <= 4 else 2
    threads = 32 * (tiling.warps + epilogue_warps + 1)
    cached_kernel(
        *(f"gemv/{weights.kernel}_gemv", device, threads, shared_bytes, tiling.cluster),
        **{field.upper(): value for field, value in tiling._replace(stages=stages)._asdict().items()},
        **weights.settings,
        COPIES_TOKENS=weights.kernel in ("mixed_input", "row_major") and norm is None,
        EPILOGUE_WARPS=epilogue_warps,
        In=x.dtype,
        Bias=dtype_of(bias, x.dtype),
        NormWeight=dtype_of(norm_weight, x.dtype),
        K=k,
        TOKENS=call.rows,
        NORMALIZES=norm is not None,
        GATED=n != weights.rows,
        MULTICAST=1,
    ).plan(
        plan,
        min(device.sm_count, n // 16) // tiling.cluster * tiling.cluster,
        *(*view(_aligned(x)), *view(addend, rank=2), norm_weight, norm.total if norm else None, m),
        *(*weights.fields, *view(bias), out, n),
        floats=(norm.eps if norm else 0, weights.largest_code, SMALLEST_SCALE),
    )


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if copy_bytes(tensor) == 16 else tensor.clone(memory_format=torch.contiguous_format)
