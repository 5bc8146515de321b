"""The operators, under the name that PyTorch users look for. Importing an operator's file declares it."""

from typing import TYPE_CHECKING

from ..ops.add_rms_norm import add_rms_norm as add_rms_norm
from ..ops.add_rms_norm_linear import add_rms_norm_linear as add_rms_norm_linear
from ..ops.attention_decode import attention_decode as attention_decode
from ..ops.attention_prefill import attention_prefill as attention_prefill
from ..ops.grouped_scaled_mm import grouped_scaled_mm as grouped_scaled_mm
from ..ops.linear import linear as linear
from ..ops.linear_8bit import linear_fp8 as linear_fp8
from ..ops.linear_8bit import linear_w8a8i8 as linear_w8a8i8
from ..ops.linear_w4 import linear_w4 as linear_w4
from ..ops.moe import moe as moe
from ..ops.quantize import quantize_fp8 as quantize_fp8
from ..ops.quantize import quantize_int8 as quantize_int8
from ..ops.rotate_and_attend import rotate_and_attend as rotate_and_attend
from ..ops.rotate_and_cache import rotate_and_cache as rotate_and_cache
from ..ops.route import linear_route as linear_route
from ..ops.route import route as route
from ..ops.scaled_mm import scaled_mm as scaled_mm
from ..ops.silu_mul import silu_mul as silu_mul
from ..ops.write_kv_cache import write_kv_cache as write_kv_cache
from ..runtime.catalog import OPERATORS

if not TYPE_CHECKING:  # Type checkers take the exports from the imports.
    __all__ = sorted(OPERATORS)
