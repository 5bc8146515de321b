"""What the Triton kernels serve."""

import torch

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BASELINE,
    BLOCK_SCALES,
    GENERAL,
    INT8_ACTIVATIONS,
    ZERO_POINTS,
    Call,
    Implementation,
    Registry,
    needs_a_block_a_row,
)
from infiniops.ops.linear_8bit import quantize_then_multiply

from .attention_decode import attention_decode
from .kernel import start_driver
from .linear_w4 import linear_w4
from .quantize import quantize
from .scaled_mm import scaled_mm
from .write_kv_cache import write_kv_cache

if torch.cuda.is_available():
    start_driver()  # A failure must fail the import, where dispatch reports it and uses another backend.


def _rank(call: Call) -> int:
    """On a CPU the kernels are interpreted, which is slower than anything else."""
    return BASELINE - 1 if call.device.kind == "cpu" else GENERAL


_LINEAR_8BIT = Implementation(quantize_then_multiply(quantize, scaled_mm), _rank, needs_a_block_a_row)
REGISTRY = Registry(
    {
        "quantize_int8": Implementation(quantize, _rank, needs_a_block_a_row),
        "quantize_fp8": Implementation(quantize, _rank, needs_a_block_a_row),
        "scaled_mm": Implementation(scaled_mm, _rank),
        "linear_w8a8i8": _LINEAR_8BIT,
        "linear_fp8": _LINEAR_8BIT,
        "grouped_scaled_mm": Implementation(scaled_mm, _rank),
        "linear_w4": Implementation(linear_w4, _rank, needs_a_block_a_row),
        "attention_decode": Implementation(attention_decode, _rank, needs_a_block_a_row),
        "write_kv_cache": Implementation(write_kv_cache, _rank, needs_a_block_a_row),
    },
    options=BLOCK_SCALES | ZERO_POINTS | ACT_ORDER | INT8_ACTIVATIONS | ATTENTION_OPTIONS,
)
