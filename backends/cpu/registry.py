"""What the `cpu` backend serves."""

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    CACHE_OPTIONS,
    INT8_ACTIVATIONS,
    PLAIN,
    ZERO_POINTS,
    Implementation,
    Registry,
    scheme_options,
)

from .attention import attention_decode
from .eight_bit import grouped_scaled_mm, linear_8bit, linear_w8a8i8, quantize, scaled_mm
from .experts import EXPERT_SCHEMES, moe
from .linear_w4 import linear_w4
from .panel_layout import PANELS
from .reference import route
from .weight_only import SCHEMES, linear
from .write_kv_cache import write_kv_cache

REGISTRY = Registry(
    {
        "quantize_int8": Implementation(quantize, options=ZERO_POINTS),
        "quantize_fp8": Implementation(quantize, options=BLOCK_SCALES),
        "scaled_mm": Implementation(scaled_mm, options=BLOCK_SCALES | ZERO_POINTS),
        "grouped_scaled_mm": Implementation(grouped_scaled_mm, options=BLOCK_SCALES),
        "linear_w8a8i8": Implementation(linear_w8a8i8),
        "linear_fp8": Implementation(linear_8bit, options=BLOCK_SCALES),
        "linear_w4": Implementation(linear_w4, layouts=(PANELS.name, PLAIN), options=ACT_ORDER | INT8_ACTIVATIONS),
        "route": Implementation(route),
        "moe": Implementation(moe, layouts=(PANELS.name, PLAIN), options=ACT_ORDER | scheme_options(*EXPERT_SCHEMES)),
        "linear": Implementation(linear, options=ACT_ORDER | scheme_options(*SCHEMES)),
        "attention_decode": Implementation(attention_decode, options=ATTENTION_OPTIONS),
        "write_kv_cache": Implementation(write_kv_cache, options=CACHE_OPTIONS),
    },
    layouts=(PANELS,),
)
