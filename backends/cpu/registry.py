"""What the `cpu` backend serves."""

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    INT8_ACTIVATIONS,
    PLAIN,
    ZERO_POINTS,
    Implementation,
    Registry,
)

from .attention import attention_decode
from .eight_bit import grouped_scaled_mm, linear_8bit, linear_w8a8i8, quantize, scaled_mm
from .linear_w4 import linear_w4
from .panel_layout import PANELS
from .write_kv_cache import write_kv_cache

REGISTRY = Registry(
    {
        "quantize_int8": Implementation(quantize),
        "quantize_fp8": Implementation(quantize),
        "scaled_mm": Implementation(scaled_mm),
        "grouped_scaled_mm": Implementation(grouped_scaled_mm),
        "linear_fp8": Implementation(linear_8bit),
        "linear_w8a8i8": Implementation(linear_w8a8i8),
        "linear_w4": Implementation(linear_w4, layouts=(PANELS.name, PLAIN)),
        "attention_decode": Implementation(attention_decode),
        "write_kv_cache": Implementation(write_kv_cache),
    },
    layouts=(PANELS,),
    options=BLOCK_SCALES | ZERO_POINTS | ACT_ORDER | INT8_ACTIVATIONS | ATTENTION_OPTIONS,
)
