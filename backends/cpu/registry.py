"""What the `cpu` backend serves."""

from infiniops.backend import PLAIN, Implementation, Registry

from . import reference
from .attention import attention_decode, write_kv_cache
from .eight_bit import linear_w8a8i8, quantize_int8, scaled_mm
from .linear_w4 import linear_w4
from .panel_layout import PANELS

REGISTRY = Registry(
    {
        "quantize_int8": Implementation(quantize_int8),
        "quantize_fp8": Implementation(reference.quantize),  # Numba has no fp8, so PyTorch's cast does the work.
        "scaled_mm": Implementation(scaled_mm),
        "linear_w8a8i8": Implementation(linear_w8a8i8),
        "linear_w4": Implementation(linear_w4, layouts=(PANELS.name, PLAIN)),
        "attention_decode": Implementation(attention_decode),
        "write_kv_cache": Implementation(write_kv_cache),
    },
    layouts=(PANELS,),
)
