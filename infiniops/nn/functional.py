"""The operators, under the name that PyTorch users look for."""

from ..ops.add_rms_norm import add_rms_norm
from ..ops.attention_decode import attention_decode
from ..ops.grouped_scaled_mm import grouped_scaled_mm
from ..ops.linear import linear
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from ..ops.linear_w4 import linear_w4
from ..ops.quantize import quantize_fp8, quantize_int8
from ..ops.rotate_and_cache import rotate_and_cache
from ..ops.scaled_mm import scaled_mm
from ..ops.silu_mul import silu_mul
from ..ops.write_kv_cache import write_kv_cache

__all__ = [
    "add_rms_norm",
    "attention_decode",
    "grouped_scaled_mm",
    "linear",
    "linear_fp8",
    "linear_w4",
    "linear_w8a8i8",
    "quantize_fp8",
    "quantize_int8",
    "rotate_and_cache",
    "scaled_mm",
    "silu_mul",
    "write_kv_cache",
]
