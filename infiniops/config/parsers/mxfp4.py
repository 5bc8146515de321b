"""The settings of `quant_method: "mxfp4"`, in which gpt-oss is published. Only its experts are quantized."""

from ...utils.settings_file import JsonObject
from ..schemes import LayerNames, LayerScheme, fp4_scheme
from .base import Parser
from .values import get_names, ignore_list


class MXFP4Parser(Parser):
    def __init__(self, keys: JsonObject) -> None:
        self.config_arguments = {"scheme": "mxfp4", "ignore": ignore_list(get_names(keys, "modules_to_not_convert"))}

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        return fp4_scheme("mxfp4", layout="gpt_oss")
