"""The operators that the Triton kernels implement, and their ranks. Each `plan` adds launches to a `Plan`."""

from functools import partial

import torch
from torch import Tensor

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BASELINE,
    BLOCK_SCALES,
    CACHE_OPTIONS,
    GENERAL,
    INT8_ACTIVATIONS,
    PLAIN,
    WIDE_HEADS,
    ZERO_POINTS,
    Call,
    Gemm,
    Implementation,
    Plan,
    Registry,
    needs_a_block_a_row,
    scheme_options,
)
from infiniops.ops.linear_8bit import Linear8Bit

from .attention.attend import attention
from .attention.write_kv_cache import rotate_and_cache, write_kv_cache
from .elementwise import silu_mul
from .elementwise.add_rms_norm import add_rms_norm
from .gemm.packed_layout import PACKED
from .gemm.scaled_mm import scaled_mm
from .gemm.weight_gemm import linear, linear_w4
from .gemm.weight_parts import SCHEMES
from .kernel import start_driver
from .moe import experts, route
from .quantize import quantize

if torch.cuda.is_available():
    start_driver()  # A failure must fail the import, where dispatch reports it and uses another backend.


def _rank(call: Call) -> int:
    """On a CPU the kernels are interpreted, which is slower than anything else."""
    return BASELINE - 1 if call.device.kind == "cpu" else GENERAL


def _linear_8bit(plan: Plan, call: Call[Gemm], operands: Linear8Bit, out: Tensor) -> None:
    scaled_mm(plan, call, operands.gemm(*operands.quantization().plan(plan, call, quantize)), out)


_LAYOUTS = (PACKED.name, PLAIN)
_tiled = partial(Implementation, rank=_rank)
_by_row = partial(Implementation, rank=_rank, declines=needs_a_block_a_row)

REGISTRY = Registry(
    {
        "quantize_int8": _by_row(plan=quantize, options=ZERO_POINTS),
        "quantize_fp8": _by_row(plan=quantize, options=BLOCK_SCALES),
        "scaled_mm": _tiled(plan=scaled_mm, options=BLOCK_SCALES | ZERO_POINTS),
        "grouped_scaled_mm": _tiled(plan=scaled_mm, options=BLOCK_SCALES),
        "linear_w8a8i8": _by_row(plan=_linear_8bit),
        "linear_fp8": _by_row(plan=_linear_8bit, options=BLOCK_SCALES),
        "linear_w4": _by_row(plan=linear_w4, layouts=_LAYOUTS, options=ACT_ORDER | INT8_ACTIVATIONS),
        "linear": _by_row(plan=linear, layouts=_LAYOUTS, options=ACT_ORDER | scheme_options(*SCHEMES)),
        "route": _tiled(plan=route.route, declines=route.declines),
        "linear_route": _tiled(plan=route.linear_route, declines=route.declines),
        "moe": _tiled(
            plan=experts.moe, layouts=_LAYOUTS, declines=experts.declines, options=ACT_ORDER | scheme_options(*SCHEMES)
        ),
        "attention_decode": _by_row(plan=attention, options=ATTENTION_OPTIONS | WIDE_HEADS),
        "attention_prefill": _by_row(plan=attention, options=ATTENTION_OPTIONS | WIDE_HEADS),
        "write_kv_cache": _by_row(plan=write_kv_cache, options=CACHE_OPTIONS),
        "rotate_and_cache": _by_row(plan=rotate_and_cache, options=CACHE_OPTIONS),
        "add_rms_norm": _by_row(plan=add_rms_norm),
        "silu_mul": _tiled(plan=silu_mul.silu_mul, declines=silu_mul.declines),
    },
    layouts=(PACKED,),
)
