"""The settings of the fp8 checkpoints of NVIDIA's Model Optimizer."""

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerNames, LayerScheme
from .base import Parser
from .config_groups import parse_kv_cache_scheme
from .values import get_bool, get_names, get_str, get_value, ignore_list


class ModelOptParser(Parser):
    """Its keys in config.json resemble compressed-tensors', and those in hf_quant_config.json have other names."""

    def __init__(self, keys: JsonObject) -> None:
        algorithm = get_str(keys, "quant_algo", default="none").upper()
        require_supported("quant_algo", algorithm, ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NONE"])
        static = algorithm == "FP8"
        for group in (keys.get("config_groups") or {}).values():
            if inputs := group.get("input_activations"):
                dynamic = get_bool(inputs, "dynamic", not static)
                require_supported(f"with quant_algo {algorithm}, input_activations' dynamic", dynamic, [not static])
        ignore = ignore_list(get_names(keys, "ignore", "exclude_modules")) if algorithm != "NONE" else ["*"]
        self._scheme = LayerScheme("fp8", "tensor" if static else "channel", static_input=static, layout="plain_fp8")
        self.config_arguments = {"scheme": "fp8", "ignore": ignore}
        self.kv_cache = _kv_cache(keys)

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        if not self.quantizes_weights:
            raise ValueError(f"{layer.name} is stored quantized, but the settings have no quant_algo")
        return self._scheme


def _kv_cache(keys: JsonObject) -> str | None:
    if isinstance(scheme := get_value(keys, "kv_cache_scheme", "kv_cache_quant_algo"), dict):
        return parse_kv_cache_scheme(scheme)
    name = str(scheme).upper()
    require_supported("kv_cache_quant_algo", name, ["FP8", "INT8", "NONE"])
    return None if name == "NONE" else name.lower()
