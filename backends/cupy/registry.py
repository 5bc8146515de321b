"""What the CUDA kernels serve, and where they are the fastest choice."""

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    GENERAL,
    INT8_ACTIVATIONS,
    PLAIN,
    TUNED,
    ZERO_POINTS,
    Call,
    Implementation,
    Registry,
    needs_a_block_a_row,
)

from .attention.decode import attention_decode
from .elementwise.add_rms_norm import add_rms_norm
from .elementwise.quantize import quantize
from .elementwise.rotate_and_cache import rotate_and_cache
from .elementwise.silu_mul import silu_mul
from .elementwise.write_kv_cache import write_kv_cache
from .gemm.fragment_layout import FRAGMENTS
from .gemm.linear_8bit import linear_8bit
from .gemm.linear_w4 import linear_w4
from .gemm.scaled_mm import scaled_mm


def _tuned(call: Call) -> int:
    return TUNED


def _rank_8bit(call: Call) -> int:
    """Without wgmma, Triton's kernel is ahead for groups, and for batches that are bound by arithmetic."""
    return TUNED if call.device.has_wgmma or (call.rows <= 64 and len(call.sizes) == 2) else GENERAL - 1


def _declines_product(call: Call) -> str | None:
    return "K must be below 2^29, as columns are counted in 32 bits" if call.sizes[1] >= 2**29 else None


_LINEAR_8BIT = Implementation(linear_8bit, _rank_8bit, _declines_product)
REGISTRY = Registry(
    {
        "quantize_int8": Implementation(quantize, _tuned),
        "quantize_fp8": Implementation(quantize, _tuned),
        "scaled_mm": Implementation(scaled_mm, _rank_8bit, _declines_product),
        "grouped_scaled_mm": Implementation(scaled_mm, _rank_8bit, _declines_product),
        "linear_w8a8i8": _LINEAR_8BIT,
        "linear_fp8": _LINEAR_8BIT,
        "linear_w4": Implementation(linear_w4, _tuned, _declines_product, layouts=(FRAGMENTS.name, PLAIN)),
        "attention_decode": Implementation(attention_decode, _tuned),
        "write_kv_cache": Implementation(write_kv_cache, _tuned, needs_a_block_a_row),
        "rotate_and_cache": Implementation(rotate_and_cache, _tuned, needs_a_block_a_row),
        "add_rms_norm": Implementation(add_rms_norm, _tuned, needs_a_block_a_row),
        "silu_mul": Implementation(silu_mul, _tuned),
    },
    layouts=(FRAGMENTS,),
    options=BLOCK_SCALES | ZERO_POINTS | ACT_ORDER | INT8_ACTIVATIONS | ATTENTION_OPTIONS,
    shows_launches=True,
)
