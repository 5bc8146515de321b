"""The interface of a checkpoint format's parser."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from ..schemes import LayerNames, LayerScheme
from .values import get_names

CONFIG_KEY = "infiniops_config"
"""Our own key in the settings, which other readers ignore. It holds the config that quantized the model."""


class Parser(ABC):
    """A subclass is constructed from a checkpoint's settings, and refuses any that our layers do not support."""

    config_arguments: dict[str, Any]
    """The arguments of the `QuantizationConfig` that describes the checkpoint, apart from `kv_cache`."""
    kv_cache: str | None = None
    dequantized: Sequence[str] = ()
    """The MXFP4 layers that `hf.save` wrote in floating point, because the format has no place for their codes."""
    weights_name = "model"
    """The name of the weights' file without its suffix, which is tried if there is no model.safetensors."""

    @property
    def quantizes_weights(self) -> bool:
        return "*" not in get_names(self.config_arguments, "ignore")

    @abstractmethod
    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        """The scheme of a layer that the checkpoint stores quantized."""

    def act_order_key(self, layer: LayerNames) -> Hashable:
        """Layers with equal keys must all be in act-order or all not be. By default that holds for the whole model."""
        return None
