"""The settings of `quant_method: "fp8"`, which DeepSeek, Qwen, vLLM, transformers and GPTQModel write."""

import re

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme
from .per_layer import PerLayerParser
from .values import get_int, get_names, get_str, require_block_size

_E4M3 = ["e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn"]
_STRATEGIES = {"tensor": "tensor", "row": "channel", "block": "block"}


class FP8Parser(PerLayerParser):
    def __init__(self, keys: JsonObject) -> None:
        super().__init__(keys, get_names(keys, "modules_to_not_convert", "ignored_layers"))

    def _parse(self, keys: JsonObject) -> LayerScheme:
        require_supported("bits", get_int(keys, "bits", default=8), [8])
        for name in ("fmt", "format", "checkpoint_format"):
            if re.search(r"e\dm\d", value := get_str(keys, name, default="")):  # Other values name no number type.
                require_supported(name, value, _E4M3)
        require_supported("scale_fmt", scale_format := get_str(keys, "scale_fmt", default="float"), ["float", "ue8m0"])
        require_supported("weight_scale_method", method := _scale_method(keys), list(_STRATEGIES))
        if method == "block":
            require_block_size(keys, "weight_block_size")
        require_supported("weight_scale_semantics", semantics := _scale_semantics(keys), ["multiplier", "inverse"])
        activations = get_str(keys, "activation_scheme", default="dynamic")
        require_supported("activation_scheme", activations, ["dynamic", "static"])
        if semantics == "inverse":  # No library says whether a static input scale would be inverted too.
            require_supported("with inverse scales, activation_scheme", activations, ["dynamic"])
        return LayerScheme(
            "fp8_block" if method == "block" else "fp8",
            _STRATEGIES[method],
            static_input=activations == "static",
            inverse_scale=semantics == "inverse",
            e8m0_scale=scale_format == "ue8m0",
            layout="fp8",
        )


def _scale_method(keys: JsonObject) -> str:
    """Only GPTQModel writes `weight_scale_semantics`, and by default it has a scale for each row."""
    unblocked = "row" if keys.get("weight_scale_semantics") else "tensor"
    return get_str(keys, "weight_scale_method", default="block" if keys.get("weight_block_size") else unblocked)


def _scale_semantics(keys: JsonObject) -> str:
    """Only GPTQModel writes `weight_scale_method`, and by default it divides the codes by the scale."""
    default = "inverse" if keys.get("weight_scale_method") else "multiplier"
    return get_str(keys, "weight_scale_semantics", default=default)
