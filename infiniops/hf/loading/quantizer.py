"""`InfiniOpsConfig`, and the quantizer that `transformers` runs when `from_pretrained` is given one."""

from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...config import ConfigLike, QuantizationConfig
from ...quantization.config_hook import QUANT_METHOD
from ...quantization.experts import WEIGHTS
from ...utils.checks import ACTIVATIONS, Checks
from ..files.resolved_files import ResolvedFiles
from .internals import let_config_override_checkpoints
from .loader import Loader
from .placement import Placement

_ON_HOST = {"": "cpu"}
_USABLE_MEMORY = 0.9
"""The share of each device that `device_map="auto"` fills. The rest is for the layer that is being quantized."""


@register_quantization_config(QUANT_METHOD)
class InfiniOpsConfig(QuantizationConfigMixin, dict[str, Any]):  # type: ignore[misc]
    """The `quantization_config` that makes `from_pretrained` give the layers that `hf.load` gives.

    It is also a dict of its keys, because `pipeline` hands it to the tokenizer too, which saves its arguments as JSON.

    Args:
        config: a `QuantizationConfig`, a preset's name or a file, by which a float checkpoint is quantized. A quantized
            checkpoint needs none, and its config may change only `kv_cache`.
    """

    def __init__(self, config: ConfigLike | None = None) -> None:
        self.quant_method: Any = QUANT_METHOD
        self.config = None if config is None else QuantizationConfig.load(config)
        dict.__init__(self, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        keys = self.config.to_dict() if self.config else None
        if keys and self.config and not self.config.names_scheme:
            del keys["scheme"]
        return {"quant_method": QUANT_METHOD, "config": keys}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if isinstance(config_dict, InfiniOpsConfig):  # `transformers` converts every dict.
            return (config_dict, kwargs) if return_unused_kwargs else config_dict
        if unknown := sorted(config_dict.keys() - {"quant_method", "config"}):
            raise ValueError(f"InfiniOpsConfig has the keys quant_method and config, got {', '.join(unknown)}")
        keys = config_dict.get("config")
        config = cls(QuantizationConfig(**keys) if isinstance(keys, dict) else keys)
        return (config, kwargs) if return_unused_kwargs else config

    # The base class iterates over pairs, and compares only `quant_method`.
    __iter__, __eq__ = dict.__iter__, dict.__eq__

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.config)


class ConfigWithLoader(InfiniOpsConfig):
    """Carries the arguments of `hf.load` that `from_pretrained` does not have."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader.config)
        self.loader = loader

    def __deepcopy__(self, memo: object) -> InfiniOpsConfig:
        """`transformers` copies the config into the model, which must not keep the files and their access token."""
        return InfiniOpsConfig(self.config)


@register_quantizer(QUANT_METHOD)
class InfiniOpsQuantizer(HfQuantizer):  # type: ignore[misc]
    """Passes the calls of `from_pretrained` to a `Loader`, which it drops once the model is loaded.

    `transformers` loads its part on the host whatever the `device_map` says. It would otherwise put whole float layers
    on the GPU wherever an architecture splits or ties its weights.
    """

    quantization_config: Any

    def __init__(self, quantization_config: InfiniOpsConfig, **options: Any) -> None:
        # With `pre_quantized`, version 5.17 would not cast the float tensors that it renames.
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self._loader: Loader | None = getattr(quantization_config, "loader", None)
        self._placement, self._awaits_map = Placement(_ON_HOST), False
        self._to_prepare: tuple[Any, list[str]] | None = None

    def update_device_map(self, device_map: Any) -> Any:
        """Return only a strategy such as "auto", from which `transformers` has yet to work out a map."""
        if isinstance(device_map, str):
            self._awaits_map = True
            return device_map
        if device_map is not None:
            self._placement = Placement(device_map)
        return None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in ACTIVATIONS:
            raise TypeError(Checks("InfiniOpsConfig").wrong("dtype", " or ".join(map(str, ACTIVATIONS)), dtype))
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError(
                "InfiniOpsConfig does not support tp_plan or distributed_config; for tensor parallelism, use "
                "infiniops.hf.load(name, config, mesh=mesh)"
            )
        if not self._loader and not options["checkpoint_files"]:
            raise NotImplementedError(
                "InfiniOpsConfig needs a model's name or folder, not a state_dict; load the float model without it, "
                "and call infiniops.quantize_"
            )
        self._to_prepare = model, options["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Only here are the tensors' renamings known, with the caller's `key_mapping`. Version 5.17 gives no model."""
        if self._to_prepare:
            (model, paths), self._to_prepare = self._to_prepare, None
            self._loader = self._loader or self._new_loader(model, paths)
            self._loader.prepare(model, weight_conversions)
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        layer, _, part = param_name.rpartition(".")
        size = self._loader.layers.bytes_per_weight(layer) if self._loader and part in ("weight", *WEIGHTS) else None
        return size or param.element_size()

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return {device: int(size * _USABLE_MEMORY) for device, size in max_memory.items()}

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """Take the map that `transformers` has worked out from a strategy, and leave it one for the host."""
        if self._awaits_map and self._loader:
            self._loader.placement = Placement(device_map)
            device_map.clear()
            device_map.update(_ON_HOST)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        """The base class would also set a flag that sends some architectures down other code than `hf.load`'s take."""
        loader, self._loader = self._loader, None
        assert loader
        if loader.finish(model) and not isinstance(self.quantization_config, ConfigWithLoader):
            model.config.quantization_config = self.quantization_config
        else:  # With these, `transformers` refuses `half()` and `float()`, which a model from `hf.load` allows.
            del model.hf_quantizer, model.is_quantized, model.quantization_method
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def _new_loader(self, model: Any, paths: list[str]) -> Loader:
        """A class for a part of the checkpoint, such as its language model, is saved without the other parts."""
        files, kind = ResolvedFiles(model.config.name_or_path, paths), type(model).__name__
        is_whole = kind in (files.settings.model_config.get("architectures") or [kind])
        config = self.quantization_config.config
        return Loader(config, files, self._placement, keeps_unused=is_whole, caller="InfiniOpsConfig")


let_config_override_checkpoints()
