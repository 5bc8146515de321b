"""The format of AutoGPTQ and GPTQModel."""

from ..config import QuantizationConfig
from ..formats.w4 import W4Weight
from ..nn import LinearW4
from ..utils.arithmetic import ceil_div
from ..utils.checks import INDICES
from .format import Keys, check_agreed, count_groups, flag, group_size_of, require, word
from .layer_rules import FormatWithRules, require_w4a16
from .stored_layer import EIGHTS, WORDS, StoredLayer

_WORDS_OF_EIGHTS = {"gptq": 0x77777777, "gptq_v2": EIGHTS}
"""The `qzeros` of a symmetric layer, by version."""


class GPTQ(FormatWithRules):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.base_name = keys.get("model_file_base_name") or f"gptq_model-4bit-{group_size_of(keys)}g"

    def _config_of(self, keys: Keys) -> QuantizationConfig:
        require("checkpoint_format", _version(keys), list(_WORDS_OF_EIGHTS))
        require("is_marlin_format", flag(keys, "is_marlin_format", False), [False])
        require_w4a16(keys)
        return QuantizationConfig("w4a16", group_size_of(keys) or 128, flag(keys, "sym", True))

    def _read(self, layer: StoredLayer, keys: Keys, config: QuantizationConfig) -> LinearW4:
        (n, k), group_size, version, g_idx = layer.shape, group_size_of(keys), _version(keys), None
        qweight = layer.take("qweight", WORDS, (ceil_div(k, 8), n))
        scales = layer.take_weight_scale("scales", 15, (count_groups(k, group_size), n))
        qzeros = layer.take("qzeros", WORDS, (len(scales), ceil_div(n, 8)))
        reordered = flag(keys, "desc_act", False) and not flag(keys, "static_groups", False)
        if "g_idx" in layer or (reordered and len(scales) > 1):
            g_idx = layer.take("g_idx", INDICES, (k,))
        for other, eights in _WORDS_OF_EIGHTS.items():
            if other != version and config.symmetric and (qzeros == eights).all():
                raise ValueError(f"{layer.name}.qzeros is in checkpoint_format {other}, not {version}")
        v2 = version == "gptq_v2"
        return LinearW4.from_weight(W4Weight.from_gptq(qweight, qzeros, scales, g_idx, v2=v2, group_size=group_size))


def _version(keys: Keys) -> str:
    check_agreed(("checkpoint_format", "format"), keys)
    return word(keys, "checkpoint_format", "format", default="gptq")
