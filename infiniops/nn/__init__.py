"""Modules built on the operators."""

from . import functional
from .attention import DecodeAttention, LatentKVCache, PagedKVCache, PrefillAttention
from .experts import Experts
from .grouped_linear import GroupedLinear
from .join import join_projections_
from .linear_8bit import LinearFP8, LinearW8A8
from .linear_w4 import LinearW4
from .quantized_linear import QuantizedLinear

__all__ = [
    "DecodeAttention",
    "Experts",
    "GroupedLinear",
    "LatentKVCache",
    "LinearFP8",
    "LinearW4",
    "LinearW8A8",
    "PagedKVCache",
    "PrefillAttention",
    "QuantizedLinear",
    "functional",
    "join_projections_",
]
