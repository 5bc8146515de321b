"""The `reference` backend: the definition of each operator, in plain PyTorch.

It runs on any device and never waits for one. Other backends may call these functions, as `run(call, operands, ...)`.
"""

from collections.abc import Callable

from infiniops.backend import (
    ACT_ORDER,
    ATTENTION_OPTIONS,
    BASELINE,
    BLOCK_SCALES,
    INT8_ACTIVATIONS,
    WIDE_HEADS,
    ZERO_POINTS,
    Implementation,
    Registry,
    scheme_options,
)
from infiniops.formats.schemes import FORMATS

from .attention import attention_decode as attention_decode
from .attention import attention_prefill as attention_prefill
from .elementwise import add_rms_norm as add_rms_norm
from .elementwise import rotate_and_cache as rotate_and_cache
from .elementwise import silu_mul as silu_mul
from .elementwise import write_kv_cache as write_kv_cache
from .experts import linear_route as linear_route
from .experts import moe as moe
from .experts import route as route
from .gemm import LINEAR_OPERATORS
from .gemm import grouped_scaled_mm as grouped_scaled_mm
from .gemm import linear as linear
from .gemm import linear_w4 as linear_w4
from .gemm import scaled_mm as scaled_mm
from .quantizers import quantize as quantize

_DEFINITIONS: dict[str, Callable[..., None]] = {
    "quantize_int8": quantize,
    "quantize_fp8": quantize,
    "scaled_mm": scaled_mm,
    "grouped_scaled_mm": grouped_scaled_mm,
    **LINEAR_OPERATORS,
    "route": route,
    "linear_route": linear_route,
    "moe": moe,
    "attention_decode": attention_decode,
    "attention_prefill": attention_prefill,
    "write_kv_cache": write_kv_cache,
    "add_rms_norm": add_rms_norm,
    "silu_mul": silu_mul,
    "rotate_and_cache": rotate_and_cache,
}
_GEMM_OPTIONS = BLOCK_SCALES | ZERO_POINTS | ACT_ORDER | INT8_ACTIVATIONS | scheme_options(*FORMATS)
REGISTRY = Registry(
    {name: Implementation(run, rank=lambda call: BASELINE) for name, run in _DEFINITIONS.items()},
    options=_GEMM_OPTIONS | ATTENTION_OPTIONS | WIDE_HEADS,
)
