"""4-bit integer weights with group scales."""

from .weight import W4A8Weight, W4Weight

__all__ = ["W4A8Weight", "W4Weight"]
