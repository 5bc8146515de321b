"""The optional features of the operators. An implementation gets only the calls whose options it lists."""

NO_OPTIONS: frozenset[str] = frozenset()

BLOCK_SCALES = frozenset({"block scales"})
ZERO_POINTS = frozenset({"activation zero points"})
ACT_ORDER = frozenset({"act-order"})
INT8_ACTIVATIONS = frozenset({"int8 activations"})
FLOAT_WEIGHTS = frozenset({"floating-point weights"})
SILU_GATE = frozenset({"the SiLU gate"})

EIGHT_BIT_CACHE = frozenset({"8-bit caches"})
CACHE_SCALES = frozenset({"cache scales"})
CACHE_OPTIONS = EIGHT_BIT_CACHE | CACHE_SCALES

SEVERAL_TOKENS = frozenset({"several query tokens"})
WINDOW = frozenset({"windows"})
SOFTCAP = frozenset({"soft caps"})
SINKS = frozenset({"sinks"})
ALIBI = frozenset({"ALiBi"})
LOG_SUM_EXP = frozenset({"return_lse"})
ATTENTION_OPTIONS = CACHE_OPTIONS | SEVERAL_TOKENS | WINDOW | SOFTCAP | SINKS | ALIBI | LOG_SUM_EXP
WIDE_HEADS = frozenset({"wide or unequal heads"})
"""Keys wider than 256, or values of another width than the keys."""


def scheme_options(*schemes: str) -> frozenset[str]:
    """The options by which an implementation of `linear` or `moe` claims the weights of these schemes."""
    return frozenset(f"{scheme} weights" for scheme in schemes)
