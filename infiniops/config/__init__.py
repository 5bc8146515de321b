"""What to quantize and how: `QuantizationConfig`, and the parsers of checkpoints' settings."""

from .quantization_config import KV_CACHES, SCHEMES, ConfigLike, QuantizationConfig, matches

__all__ = ["KV_CACHES", "SCHEMES", "ConfigLike", "QuantizationConfig", "matches"]
