"""Tells whether a `QuantizationConfig` describes a layer that is already quantized."""

from torch import nn

from ...config import QuantizationConfig
from ...formats.integer import IntegerWeight
from ...nn import QuantizedLinear


def config_describes(config: QuantizationConfig, name: str, layer: nn.Module | None) -> bool:
    """Whether quantizing by `config` gives a layer of this kind. A layer of None stands for one in floating point."""
    wanted = config.for_layer(name)
    if wanted is None or not isinstance(layer, QuantizedLinear):
        return wanted is None and not isinstance(layer, QuantizedLinear)
    if wanted.scheme != layer.scheme:
        return False
    weight, k = layer.quantized_weight, layer.in_features
    # A format that has no use for a setting matches any value of it.
    stored = {"group_size": wanted.group_size, "symmetric": wanted.symmetric} | weight.settings
    if isinstance(weight, IntegerWeight):  # It has no such setting, as its zero points tell.
        stored["symmetric"] = weight.is_symmetric()
    widths = {k if size == -1 else min(size, k) for size in (wanted.group_size, stored["group_size"])}
    return len(widths) == 1 and wanted.symmetric == stored["symmetric"]
