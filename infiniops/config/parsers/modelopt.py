"""The settings of the fp8 and NVFP4 checkpoints of NVIDIA's Model Optimizer."""

from statistics import mode

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerNames, LayerScheme, fp4_scheme
from .base import Parser
from .config_groups import parse_kv_cache_scheme
from .values import get_bool, get_int, get_names, get_str, get_value, ignore_list, layer_pattern

_SCHEMES = {
    "FP8": LayerScheme("fp8", "tensor", static_input=True, layout="plain_fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScheme("fp8", "channel", layout="plain_fp8"),
    "NVFP4": fp4_scheme("nvfp4", layout="modelopt_fp4"),
    "W4A16_NVFP4": fp4_scheme("nvfp4", layout="modelopt_fp4"),
}


class ModelOptParser(Parser):
    """Its keys in config.json resemble compressed-tensors', and those in hf_quant_config.json have other names.

    With the `quant_algo` MIXED_PRECISION, `quantized_layers` gives one for each layer.
    """

    def __init__(self, keys: JsonObject) -> None:
        require_supported("quant_algo", algorithm := _algorithm(keys), [*_SCHEMES, "MIXED_PRECISION", "NONE"])
        self._scheme = _parse(keys) if algorithm in _SCHEMES else None
        listed = keys["quantized_layers"] if algorithm == "MIXED_PRECISION" else {}
        self._layers = {name: _parse(each) for name, each in listed.items()}
        names = [self._scheme.name] if self._scheme else [each.name for each in self._layers.values()]
        default = mode(names or ["fp8"])
        overrides = {layer_pattern(name): each.name for name, each in self._layers.items() if each.name != default}
        ignore = ignore_list(get_names(keys, "ignore", "exclude_modules"), head="lm_head" not in self._layers)
        self.config_arguments = {"scheme": default, "ignore": ignore if names else ["*"], "overrides": overrides}
        self.kv_cache = _kv_cache(keys)

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        """An entry of `quantized_layers` may name a module that holds the layer, such as all the experts."""
        parts = layer.name.split(".")
        paths = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
        if (scheme := next(filter(None, map(self._layers.get, paths)), self._scheme)) is None:
            raise ValueError(f"{layer.name} is stored quantized, but the settings have no quant_algo for it")
        return scheme


def _algorithm(keys: JsonObject) -> str:
    return get_str(keys, "quant_algo", default="none").upper()


def _parse(keys: JsonObject) -> LayerScheme:
    require_supported("quant_algo", algorithm := _algorithm(keys), list(_SCHEMES))
    scheme = _SCHEMES[algorithm]
    if scheme.name == "nvfp4":
        require_supported("group_size", get_int(keys, "group_size", default=scheme.group_size), [scheme.group_size])
        return scheme
    for group in (keys.get("config_groups") or {}).values():
        if inputs := group.get("input_activations"):
            dynamic = get_bool(inputs, "dynamic", expected := not scheme.static_input)
            require_supported(f"with quant_algo {algorithm}, input_activations' dynamic", dynamic, [expected])
    return scheme


def _kv_cache(keys: JsonObject) -> str | None:
    if isinstance(scheme := get_value(keys, "kv_cache_scheme", "kv_cache_quant_algo"), dict):
        return parse_kv_cache_scheme(scheme)
    name = str(scheme).upper()
    require_supported("kv_cache_quant_algo", name, ["FP8", "INT8", "NONE"])
    return None if name == "NONE" else name.lower()
