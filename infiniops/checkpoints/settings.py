"""Finding a checkpoint's quantization settings, and the format that they name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ..config import KV_CACHES, QuantizationConfig
from ..nn import QuantizedLinear
from ..utils.settings_file import parse_json
from .awq import AWQ
from .compressed_tensors import CompressedTensors
from .fbgemm import FBGEMM
from .format import Format, Keys, check_agreed, refuse_transforms, require, word
from .fp8 import NativeFP8
from .gptq import GPTQ
from .modelopt import ModelOpt
from .stored_layer import StoredLayer

CACHE_KEY = "infiniops_kv_cache"
"""At the top of config.json, where other readers pass over it. A `kv_cache_scheme` would have them expect scales."""
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")

_PLACES = ("quantization_config", "compression_config")
_FORMATS: dict[str, Callable[[Keys], Format]] = {
    "awq": AWQ,
    "gptq": GPTQ,
    "compressed-tensors": CompressedTensors,
    "fp8": NativeFP8,
    "fbgemm_fp8": FBGEMM,
    "modelopt": ModelOpt,
}

Find = Callable[[str], Path | None]
"""Gives a model's file by its name, if it has one."""


class Settings(NamedTuple):
    source: str
    model: Keys
    """config.json, without its quantization settings."""
    format: Format | None
    kv_cache: str | None

    @property
    def base_name(self) -> str:
        return (self.format or Format).base_name

    @property
    def config(self) -> QuantizationConfig | None:
        return None if self.format is None else replace(self.format.config, kv_cache=self.kv_cache)

    @property
    def quantizes_weights(self) -> bool:
        """compressed-tensors' settings may be only for the cache, or for nothing."""
        return self.format is not None and "*" not in self.format.config.ignore

    def check(self, layers: list[StoredLayer]) -> None:
        """What no one of the quantized layers shows. Without its g_idx, one in act-order looks like a plain one."""
        if self.format is None:
            return
        with _blaming(self.source):
            if self.quantizes_weights and not layers:
                raise ValueError("its settings say that it is quantized, but every layer is stored in floating point")
            for part in ("g_idx", "weight_g_idx"):
                ordered = {self.format.scheme_of(layer): layer.name for layer in layers if part in layer}
                for layer in layers:
                    if ordered and part not in layer and (other := ordered.get(self.format.scheme_of(layer))):
                        raise ValueError(f"{layer.name}.{part} is missing, although {other} has one")

    def read(self, stored: StoredLayer, device: torch.device) -> QuantizedLinear:
        """The layer, without its bias. Its tensors are unpacked on the device, which is quicker, if it has values."""
        assert self.format
        stored = replace(stored, tensors=dict(stored.tensors), device="cpu" if device.type == "meta" else device)
        with _blaming(f"{self.source}, layer {stored.name}"):
            layer = self.format.read(stored)
            stored.check_all_taken()
        return layer


def config_of_folder(folder: Path) -> QuantizationConfig:
    config = read_settings(str(folder), lambda name: folder / name if (folder / name).exists() else None).config
    if config is None:
        raise ValueError(f"{folder} has no quantization settings: it is not a quantized model")
    return config


def read_settings(source: str, find: Find) -> Settings:
    model = read_json(find("config.json"))
    separate = next((read_json(path) for name in SETTINGS_FILES if (path := find(name))), {})
    with _blaming(source):
        places = [holder.pop(place, None) for holder in (model, model.get("text_config") or {}) for place in _PLACES]
        inline: Keys = next(filter(None, places), {})
        format = _read_format(_flattened(inline), _flattened(separate)) if inline or separate else None
        kv_cache = model.pop(CACHE_KEY, format and format.config.kv_cache)
        require(CACHE_KEY, kv_cache, [*KV_CACHES, None])
    return Settings(source, model, format, kv_cache)


def read_json(path: Path | None) -> Keys:
    """No keys if there is no file. Any encoding of JSON will do, with or without a byte-order mark."""
    try:
        keys = {} if path is None else parse_json(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(keys, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(keys).__name__}")
    return keys


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Put `what` before an error's message. A setting of the wrong JSON type shows as one of the last three."""
    try:
        yield
    except NotImplementedError as error:
        raise NotImplementedError(f"{what}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{what}: the quantization settings are malformed: {error!r}") from error


def _flattened(keys: Keys) -> Keys:
    """ModelOpt keeps its settings a level down."""
    return keys | keys["quantization"] if isinstance(keys.get("quantization"), dict) else keys


def _read_format(inline: Keys, separate: Keys) -> Format | None:
    keys = separate | {name: value for name, value in inline.items() if value is not None}
    if not keys:
        return None
    require("quant_method", method := _method(keys, bool(separate)), list(_FORMATS))
    # These show in no tensor's shape, so the wrong one of two would not be noticed later.
    if method in ("gptq", "awq"):
        check_agreed(("checkpoint_format", "format"), inline, separate)
    for name in ("quant_algo", "weight_scale_semantics"):
        check_agreed([name], inline, separate)
    if method != "fp8":
        require("weight_scale_semantics", word(keys, "weight_scale_semantics", default="multiplier"), ["multiplier"])
    refuse_transforms(keys)
    return _FORMATS[method](keys)


def _method(keys: Keys, has_own_file: bool) -> str:
    """The separate files of AutoAWQ, AutoGPTQ and ModelOpt may not name it."""
    implied = "awq" if "zero_point" in keys or "version" in keys else "gptq" if has_own_file else "unnamed"
    implied = "compressed-tensors" if "config_groups" in keys else implied
    implied = "modelopt" if "quant_algo" in keys else implied
    method = word(keys, "quant_method", "method", default=implied)
    return {"compressed_tensors": "compressed-tensors", "modelopt_fp8": "modelopt"}.get(method, method)
