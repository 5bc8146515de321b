"""What the `cpu` backend serves."""

from collections.abc import Callable
from typing import Any

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    CACHE_OPTIONS,
    INT8_ACTIVATIONS,
    PLAIN,
    WIDE_HEADS,
    ZERO_POINTS,
    Implementation,
    Registry,
    scheme_options,
)

from .attention.attend import attention
from .elementwise import add_rms_norm, silu_mul
from .experts import moe
from .gemm.operators import grouped_scaled_mm, linear, linear_8bit, linear_w4, scaled_mm
from .gemm.panel_layout import PANELS
from .jit.plan_cache import cached
from .kv_cache import rotate_and_cache, write_kv_cache
from .quantize import quantize
from .reference import linear_route, route

_LAYOUTS = (PANELS.name, PLAIN)
_WEIGHT_ONLY = scheme_options("w8a16", "fp8a16", "mxfp4", "nvfp4")
_ALL_SCHEMES = _WEIGHT_ONLY | scheme_options("w8a8", "fp8", "fp8_block", "w4a16", "w4a8")


def _planned(planner: Callable[..., None], **settings: Any) -> Implementation:
    return Implementation(plan=cached(planner), **settings)


REGISTRY = Registry(
    {
        "quantize_int8": _planned(quantize, options=ZERO_POINTS),
        "quantize_fp8": _planned(quantize, options=BLOCK_SCALES),
        "scaled_mm": _planned(scaled_mm, options=BLOCK_SCALES | ZERO_POINTS),
        "grouped_scaled_mm": _planned(grouped_scaled_mm, options=BLOCK_SCALES),
        "linear_w8a8i8": _planned(linear_8bit),
        "linear_fp8": _planned(linear_8bit, options=BLOCK_SCALES),
        "linear_w4": _planned(linear_w4, layouts=_LAYOUTS, options=ACT_ORDER | INT8_ACTIVATIONS),
        "linear": _planned(linear, layouts=_LAYOUTS, options=ACT_ORDER | _WEIGHT_ONLY | scheme_options("16-bit")),
        "route": Implementation(route),
        "linear_route": Implementation(linear_route),
        "moe": _planned(moe, layouts=_LAYOUTS, options=ACT_ORDER | _ALL_SCHEMES),
        "attention_decode": _planned(attention, options=ATTENTION_OPTIONS | WIDE_HEADS),
        "attention_prefill": _planned(attention, options=ATTENTION_OPTIONS | WIDE_HEADS),
        "write_kv_cache": _planned(write_kv_cache, options=CACHE_OPTIONS),
        "add_rms_norm": _planned(add_rms_norm),
        "silu_mul": _planned(silu_mul),
        "rotate_and_cache": _planned(rotate_and_cache, options=CACHE_OPTIONS),
    },
    layouts=(PANELS,),
)
