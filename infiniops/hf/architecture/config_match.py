"""Tells whether a `QuantizationConfig` describes a layer that is already quantized."""

from torch import nn

from ...config import QuantizationConfig
from ...nn import LinearW4, QuantizedLinear


def config_describes(config: QuantizationConfig, name: str, layer: nn.Module | None) -> bool:
    """Whether quantizing by `config` gives a layer of this kind. A layer of None stands for one in floating point."""
    wanted, scheme = config.for_layer(name), layer.scheme if isinstance(layer, QuantizedLinear) else None
    if wanted is None or wanted.scheme != scheme:
        return wanted is None and scheme is None
    if not isinstance(layer, LinearW4):
        return True
    weight, k = layer.quantized_weight.unpack(), layer.in_features
    widths = {k if size == -1 else min(size, k) for size in (wanted.group_size, weight.group_size)}
    return len(widths) == 1 and wanted.symmetric == bool((weight.zeros == 8).all())
