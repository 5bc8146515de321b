"""AutoAWQ's GEMM format."""

from ..config import QuantizationConfig
from ..formats.w4 import W4Weight
from ..nn import LinearW4
from .format import Keys, count_groups, flag, group_size_of, names, require, word
from .layer_rules import FormatWithRules, require_w4a16
from .stored_layer import EIGHTS, WORDS, StoredLayer


class AWQ(FormatWithRules):
    def __init__(self, keys: Keys) -> None:
        super().__init__(keys, [f"*{part}*" for part in names(keys, "modules_to_not_convert") if part != "lm_head"])

    def _config_of(self, keys: Keys) -> QuantizationConfig:
        require_w4a16(keys)
        for name in ("version", "format", "checkpoint_format"):  # The other layouts have the same tensor names.
            require(name, word(keys, name, default="gemm"), ["gemm"])
        if word(keys, "backend", default="") == "llm-awq":
            raise NotImplementedError('backend = "llm-awq" is not supported, only the "gemm" layout')
        symmetric = not flag(keys, "zero_point", True) and flag(keys, "sym", True)
        return QuantizationConfig("w4a16", group_size_of(keys) or 128, symmetric)

    def _read(self, layer: StoredLayer, keys: Keys, config: QuantizationConfig) -> LinearW4:
        (n, k), group_size = layer.shape, group_size_of(keys)
        if group_size and group_size < k and k % group_size:
            raise ValueError(f"group_size = {group_size} does not divide the {k} inputs, as AWQ's must")
        qweight = layer.take("qweight", WORDS, (k, n // 8))
        scales = layer.take_weight_scale("scales", 15, (count_groups(k, group_size), n))
        qzeros = layer.take("qzeros", WORDS, (len(scales), n // 8))
        if config.symmetric and (qzeros != EIGHTS).any():
            raise ValueError(f"{layer.name}.qzeros is not all 8, but the config says zero_point: false")
        return LinearW4.from_weight(W4Weight.from_awq(qweight, qzeros, scales))
