"""All that a backend needs from the front end. An entry point of the group `infiniops.backends` names a `Backend`."""

from ..device import Device
from .call import Attention, CacheWrite, Call, Elementwise, Gemm, Mixture, Problem, Routing
from .layout import Layout
from .options import (
    ACT_ORDER,
    ALIBI,
    ATTENTION_OPTIONS,
    BLOCK_SCALES,
    CACHE_OPTIONS,
    CACHE_SCALES,
    EIGHT_BIT_CACHE,
    INT8_ACTIVATIONS,
    LOG_SUM_EXP,
    NO_OPTIONS,
    SEVERAL_TOKENS,
    SINKS,
    SOFTCAP,
    WIDE_HEADS,
    WINDOW,
    ZERO_POINTS,
    scheme_options,
)
from .plan import Launch, Plan
from .registry import BASELINE, GENERAL, TUNED, Backend, Implementation, Registry, needs_a_block_a_row, needs_ampere
from .tuning import Tunable
from .weight import PLAIN, QuantizedWeight

__all__ = [
    "ACT_ORDER",
    "ALIBI",
    "ATTENTION_OPTIONS",
    "BASELINE",
    "BLOCK_SCALES",
    "CACHE_OPTIONS",
    "CACHE_SCALES",
    "EIGHT_BIT_CACHE",
    "GENERAL",
    "INT8_ACTIVATIONS",
    "LOG_SUM_EXP",
    "NO_OPTIONS",
    "PLAIN",
    "SEVERAL_TOKENS",
    "SINKS",
    "SOFTCAP",
    "TUNED",
    "WIDE_HEADS",
    "WINDOW",
    "ZERO_POINTS",
    "Attention",
    "Backend",
    "CacheWrite",
    "Call",
    "Device",
    "Elementwise",
    "Gemm",
    "Implementation",
    "Launch",
    "Layout",
    "Mixture",
    "Plan",
    "Problem",
    "QuantizedWeight",
    "Registry",
    "Routing",
    "Tunable",
    "needs_a_block_a_row",
    "needs_ampere",
    "scheme_options",
]
