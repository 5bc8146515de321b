"""Whether a config describes layers that are quantized already."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...checkpoints import Settings
from ...config import QuantizationConfig
from ...nn import LinearW4, QuantizedLinear
from ..loading.cpu_model import CpuModel
from .meta_model import linear_shapes
from .model_classes import left_in_floating_point


def check_agrees(config: QuantizationConfig, settings: Settings, cpu_model: CpuModel, device: torch.device) -> None:
    """Quantizing twice would add the two errors, and passing over a config would mislead."""
    own, weights = settings.config, replace(config, kv_cache=None)
    assert own
    only_cache = config.kv_cache and not config.names_scheme and weights == QuantizationConfig()
    if only_cache or weights in (replace(own, kv_cache=None), QuantizationConfig(own.scheme)):
        return
    for name in governed_layers(cpu_model.model, cpu_model.stored):
        if not describes(
            config, name, settings.read(cpu_model.stored[name], device) if name in cpu_model.stored else None
        ):
            raise ValueError(
                f"hf.load: {settings.source} is already quantized, as {own.scheme}, and cannot be quantized again by "
                f"{config}, which differs on {name}; give no config, or one that sets only kv_cache"
            )


def governed_layers(model: Any, quantized: Collection[str]) -> list[str]:
    """Those that a config has to describe: all but those that `hf.load` would leave in floating point."""
    spared = left_in_floating_point(model)
    return [
        name for name in dict.fromkeys([*linear_shapes(model), *quantized]) if name in quantized or name not in spared
    ]


def describes(config: QuantizationConfig, name: str, layer: nn.Module | None) -> bool:
    """Whether quantizing by `config` gives a layer of this kind. None is one in floating point."""
    wanted, scheme = config.for_layer(name), layer.scheme if isinstance(layer, QuantizedLinear) else None
    if wanted is None or wanted.scheme != scheme:
        return wanted is None and scheme is None
    if not isinstance(layer, LinearW4):
        return True
    weight, k = layer.quantized_weight.unpack(), layer.in_features
    widths = {k if size == -1 else min(size, k) for size in (wanted.group_size, weight.group_size)}
    return len(widths) == 1 and wanted.symmetric == bool((weight.zeros == 8).all())
