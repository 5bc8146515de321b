"""The settings of AutoAWQ's GEMM format."""

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme
from .per_layer import PerLayerParser
from .values import get_bool, get_names, get_str, integer_scheme


class AWQParser(PerLayerParser):
    def __init__(self, keys: JsonObject) -> None:
        substrings = get_names(keys, "modules_to_not_convert")
        super().__init__(keys, [f"*{substring}*" for substring in substrings if substring != "lm_head"])

    def _parse(self, keys: JsonObject) -> LayerScheme:
        for name in ("version", "format", "checkpoint_format"):  # The other layouts have the same tensor names.
            require_supported(name, get_str(keys, name, default="gemm"), ["gemm"])
        if get_str(keys, "backend", default="") == "llm-awq":
            raise NotImplementedError('backend = "llm-awq" is not supported, only the "gemm" layout')
        symmetric = not get_bool(keys, "zero_point", True) and get_bool(keys, "sym", True)
        return integer_scheme(keys, "awq", symmetric)
