"""The settings of `quant_method: "mxfp4"`, in which gpt-oss is published. Only its experts are quantized."""

from ...utils.settings_file import JsonObject
from ..schemes import LayerNames, LayerScheme, fp4_scheme
from .base import CONFIG_KEY, Parser
from .values import get_names, ignore_list

_DEQUANTIZED_KEY = "infiniops_dequantized"


class MXFP4Parser(Parser):
    def __init__(self, keys: JsonObject) -> None:
        published = {"scheme": "mxfp4", "ignore": ignore_list(get_names(keys, "modules_to_not_convert"))}
        self.config_arguments = {**(keys.get(CONFIG_KEY) or published)}
        self.dequantized = get_names(keys, _DEQUANTIZED_KEY)

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        return fp4_scheme("mxfp4", layout="gpt_oss")


def write_gpt_oss_settings(dequantized: list[str], config: JsonObject | None) -> JsonObject:
    """Return the `quantization_config` of config.json. `config` is as for compressed-tensors' `write_settings`."""
    return {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
        _DEQUANTIZED_KEY: dequantized,
        CONFIG_KEY: config and config | {"kv_cache": None},
    }
