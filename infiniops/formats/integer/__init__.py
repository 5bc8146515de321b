"""What 4-bit and 8-bit integer weights share: group scales, act-order, and the packings of AWQ and GPTQ."""

from .weight import IntegerWeight

__all__ = ["IntegerWeight"]
