"""The settings of `quant_method: "fbgemm_fp8"`, which has a scale for each output and dynamic activations."""

from ...utils.settings_file import JsonObject
from ..schemes import LayerNames, LayerScheme
from .base import Parser
from .values import get_names, get_value, ignore_list


class FBGEMMParser(Parser):
    def __init__(self, keys: JsonObject) -> None:
        # FBGEMM caps the maximum from which it computes a token's scale, so all values past the cap saturate.
        limit = float(get_value(keys, "activation_scale_ub", default=1200))
        if not limit > 0:
            raise ValueError(f"activation_scale_ub must be positive, got {limit}")
        self._scheme = LayerScheme("fp8", "channel", input_limit=limit, layout="plain_fp8")
        self.config_arguments = {"scheme": "fp8", "ignore": ignore_list(get_names(keys, "modules_to_not_convert"))}

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        return self._scheme
