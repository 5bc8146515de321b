"""The settings of AutoGPTQ and GPTQModel."""

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme
from .per_layer import PerLayerParser
from .values import check_consistent, get_bits, get_bool, get_group_size, get_str, integer_scheme


class GPTQParser(PerLayerParser):
    def __init__(self, keys: JsonObject) -> None:
        super().__init__(keys)
        usual_name = f"gptq_model-{get_bits(keys)}bit-{get_group_size(keys)}g"
        self.weights_name = keys.get("model_file_base_name") or usual_name

    def _parse(self, keys: JsonObject) -> LayerScheme:
        check_consistent(("checkpoint_format", "format"), keys)
        layout = get_str(keys, "checkpoint_format", "format", default="gptq")
        require_supported("checkpoint_format", layout, ["gptq", "gptq_v2"])
        require_supported("is_marlin_format", get_bool(keys, "is_marlin_format", False), [False])
        act_order = get_bool(keys, "desc_act", False) and not get_bool(keys, "static_groups", False)
        return integer_scheme(keys, layout, get_bool(keys, "sym", True), act_order)
