"""The operators that the CUDA kernels implement, and their ranks.

Each `plan` is a launcher: it chooses a kernel and a tiling, and adds launches and workspaces to a `Plan`. The runtime
then runs and caches the plan, so launchers must keep the rules in infiniops/backend/plan.py.
"""

from functools import partial

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    CACHE_OPTIONS,
    GENERAL,
    INT8_ACTIVATIONS,
    PLAIN,
    TUNED,
    WIDE_HEADS,
    ZERO_POINTS,
    Call,
    Gemm,
    Implementation,
    Registry,
    needs_a_block_a_row,
    scheme_options,
)
from infiniops.formats.schemes import FORMATS

from .attention import rotate_and_attend as fused_attention
from .attention.selection import attention, declines_attention, rank_attention
from .elementwise.add_rms_norm import add_rms_norm
from .elementwise.quantize import quantize
from .elementwise.rotate_and_cache import rotate_and_cache
from .elementwise.silu_mul import silu_mul
from .elementwise.write_kv_cache import write_kv_cache
from .formats.fragment_layout import FRAGMENTS
from .gemm import add_rms_norm_linear as fused
from .gemm.linear_8bit import linear_8bit
from .gemm.mixed_input import linear, linear_w4
from .gemm.scaled_mm import scaled_mm
from .moe.moe import declines_moe, moe
from .moe.route import declines_route, linear_route, route


def _rank_8bit(call: Call[Gemm]) -> int:
    """Without wgmma, Triton's kernel is faster for grouped GEMMs and for compute-bound batches."""
    return TUNED if call.device.has_wgmma or (call.rows <= 64 and not call.problem.grouped) else GENERAL - 1


def _declines_gemm(call: Call[Gemm]) -> str | None:
    return "K must be below 2^29, as columns are counted in 32 bits" if call.problem.k >= 2**29 else None


_tuned = partial(Implementation, rank=lambda call: TUNED)
_gemm_8bit = partial(Implementation, rank=_rank_8bit, declines=_declines_gemm)
_attention = Implementation(
    plan=attention, rank=rank_attention, declines=declines_attention, options=ATTENTION_OPTIONS | WIDE_HEADS
)

REGISTRY = Registry(
    {
        "quantize_int8": _tuned(plan=quantize, options=ZERO_POINTS),
        "quantize_fp8": _tuned(plan=quantize, options=BLOCK_SCALES),
        "scaled_mm": _gemm_8bit(plan=scaled_mm, options=BLOCK_SCALES | ZERO_POINTS),
        "grouped_scaled_mm": _gemm_8bit(plan=scaled_mm, options=BLOCK_SCALES),
        "linear_w8a8i8": _gemm_8bit(plan=linear_8bit),
        "linear_fp8": _gemm_8bit(plan=linear_8bit, options=BLOCK_SCALES),
        "linear_w4": _tuned(
            plan=linear_w4,
            declines=_declines_gemm,
            layouts=(FRAGMENTS.name, PLAIN),
            options=ACT_ORDER | INT8_ACTIVATIONS,
        ),
        "linear": _tuned(
            plan=linear,
            declines=_declines_gemm,
            layouts=(FRAGMENTS.name, PLAIN),
            options=ACT_ORDER | scheme_options("w8a16", "fp8a16", "mxfp4", "nvfp4"),
        ),
        "route": _tuned(plan=route, declines=declines_route),
        "linear_route": _tuned(plan=linear_route, declines=declines_route),
        "moe": _tuned(
            plan=moe,
            declines=declines_moe,
            layouts=(FRAGMENTS.name, PLAIN),
            options=ACT_ORDER | scheme_options(*FORMATS),
        ),
        "attention_decode": _attention,
        "attention_prefill": _attention,
        "write_kv_cache": _tuned(plan=write_kv_cache, declines=needs_a_block_a_row, options=CACHE_OPTIONS),
        "rotate_and_cache": _tuned(plan=rotate_and_cache, declines=needs_a_block_a_row, options=CACHE_OPTIONS),
        "rotate_and_attend": _tuned(
            plan=fused_attention.rotate_and_attend, declines=fused_attention.declines, options=ATTENTION_OPTIONS
        ),
        "add_rms_norm": _tuned(plan=add_rms_norm, declines=needs_a_block_a_row),
        "add_rms_norm_linear": _tuned(
            plan=fused.add_rms_norm_linear,
            declines=fused.declines,
            layouts=(FRAGMENTS.name, PLAIN),
            options=fused.OPTIONS,
        ),
        "silu_mul": _tuned(plan=silu_mul),
    },
    layouts=(FRAGMENTS,),
)
