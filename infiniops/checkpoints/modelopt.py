"""The fp8 checkpoints of NVIDIA's Model Optimizer."""

from ..config import QuantizationConfig
from ..nn import LinearFP8
from ..utils.checks import FP8
from .compressed_scheme import cache_format
from .format import Format, Keys, flag, names, require, setting, skip_list, word
from .stored_layer import ONE_ELEMENT, StoredLayer


class ModelOpt(Format):
    """Its keys in config.json resemble compressed-tensors', and those in hf_quant_config.json have other names."""

    def __init__(self, keys: Keys) -> None:
        algorithm = word(keys, "quant_algo", default="none").upper()
        require("quant_algo", algorithm, ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NONE"])
        self._static = algorithm == "FP8"
        for group in (keys.get("config_groups") or {}).values():
            if inputs := group.get("input_activations"):
                dynamic = flag(inputs, "dynamic", not self._static)
                require(f"with quant_algo {algorithm}, input_activations' dynamic", dynamic, [not self._static])
        ignore = skip_list(names(keys, "ignore", "exclude_modules")) if algorithm != "NONE" else "*"
        self.config = QuantizationConfig("fp8", kv_cache=_cache_format(keys), ignore=ignore)

    def read(self, layer: StoredLayer) -> LinearFP8:
        if "*" in self.config.ignore:
            raise ValueError(f"{layer.name} is stored quantized, but the settings have no quant_algo")
        n, k = layer.shape
        codes = layer.take("weight", (FP8,), (n, k))
        scale = layer.take_weight_scale("weight_scale", 448, *(ONE_ELEMENT if self._static else ((n,), (n, 1))))
        input_scale = layer.take_input_scale("input_scale") if self._static else None
        layer.drop_input_scale()
        return LinearFP8.from_codes(codes, scale, input_scale=input_scale)


def _cache_format(keys: Keys) -> str | None:
    if isinstance(scheme := setting(keys, "kv_cache_scheme", "kv_cache_quant_algo"), dict):
        return cache_format(scheme)
    name = str(scheme).upper()
    require("kv_cache_quant_algo", name, ["FP8", "INT8", "NONE"])
    return None if name == "NONE" else name.lower()
