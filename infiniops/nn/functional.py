"""The operators, under the name that PyTorch users look for."""

from ..ops.attention_decode import attention_decode
from ..ops.grouped_scaled_mm import grouped_scaled_mm
from ..ops.linear_8bit import linear_fp8, linear_w8a8i8
from ..ops.linear_w4 import linear_w4
from ..ops.quantize import quantize_fp8, quantize_int8
from ..ops.scaled_mm import scaled_mm
from ..ops.write_kv_cache import write_kv_cache

__all__ = [
    "attention_decode",
    "grouped_scaled_mm",
    "linear_fp8",
    "linear_w4",
    "linear_w8a8i8",
    "quantize_fp8",
    "quantize_int8",
    "scaled_mm",
    "write_kv_cache",
]
