"""The settings of AutoAWQ's GEMM format."""

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme
from .per_layer import PerLayerParser
from .values import get_bool, get_group_size, get_names, get_str, require_w4a16


class AWQParser(PerLayerParser):
    def __init__(self, keys: JsonObject) -> None:
        substrings = get_names(keys, "modules_to_not_convert")
        super().__init__(keys, [f"*{substring}*" for substring in substrings if substring != "lm_head"])

    def _parse(self, keys: JsonObject) -> LayerScheme:
        require_w4a16(keys)
        for name in ("version", "format", "checkpoint_format"):  # The other layouts have the same tensor names.
            require_supported(name, get_str(keys, name, default="gemm"), ["gemm"])
        if get_str(keys, "backend", default="") == "llm-awq":
            raise NotImplementedError('backend = "llm-awq" is not supported, only the "gemm" layout')
        symmetric = not get_bool(keys, "zero_point", True) and get_bool(keys, "sym", True)
        group_size = get_group_size(keys)
        return LayerScheme("w4a16", "channel" if group_size == -1 else "group", group_size, symmetric, layout="awq")
