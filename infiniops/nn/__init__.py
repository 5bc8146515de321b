"""Modules built on the operators."""

from . import functional
from .attention import DecodeAttention, PagedKVCache
from .linear_w4 import LinearW4
from .linear_w8a8 import LinearW8A8
from .quantized_linear import QuantizedLinear

__all__ = ["DecodeAttention", "LinearW4", "LinearW8A8", "PagedKVCache", "QuantizedLinear", "functional"]
