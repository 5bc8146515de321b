"""4-bit integer weights with group scales, act-order, and the packings of AWQ and GPTQ."""

from .weight import W4A8Weight, W4Weight

__all__ = ["W4A8Weight", "W4Weight"]
