"""Tells whether a `QuantizationConfig` describes a layer that is already quantized."""

from torch import nn

from ...backend import QuantizedWeight
from ...config import QuantizationConfig
from ...formats.integer import IntegerWeight
from ...nn import Experts, QuantizedLinear
from ...utils.arithmetic import columns_per_group


def config_describes(wanted: QuantizationConfig | None, layer: nn.Module | None) -> bool:
    """Whether quantizing by a layer's config gives a layer of this kind. None stands for floating point in both."""
    if wanted is None or not isinstance(layer, QuantizedLinear | Experts):
        return wanted is None and not isinstance(layer, QuantizedLinear | Experts)
    if isinstance(layer, Experts):
        return all(_describes(wanted, each.quantized_weight.expert(0)) for each in (layer.gate_up, layer.down))
    return _describes(wanted, layer.quantized_weight)


def _describes(wanted: QuantizationConfig, weight: QuantizedWeight) -> bool:
    if wanted.scheme != weight.scheme:
        return False
    k = weight.shape[1]
    # A format that has no use for a setting matches any value of it.
    stored = {"group_size": wanted.group_size, "symmetric": wanted.symmetric} | weight.settings
    if isinstance(weight, IntegerWeight):  # It has no such setting, as its zero points tell.
        stored["symmetric"] = weight.is_symmetric()
    widths = {columns_per_group(size, k) for size in (wanted.group_size, stored["group_size"])}
    return len(widths) == 1 and wanted.symmetric == stored["symmetric"]
