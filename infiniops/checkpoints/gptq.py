"""The format of AutoGPTQ and GPTQModel."""

import re
from contextlib import suppress

from ..config import QuantizationConfig
from ..expressions import check_expression
from ..nn import LinearW4
from ..ops.checks import INDICES
from ..planning import ceil_div
from ..w4_weight import W4Weight
from .format import Format, Keys, count_groups, flag, group_size_of, require, setting, skip_list
from .stored_layer import WORDS, StoredLayer

_WORDS_OF_EIGHTS = {"gptq": 0x77777777, "gptq_v2": 0x88888888 - 2**32}
"""The `qzeros` of a symmetric layer, by version."""


class GPTQ(Format):
    def __init__(self, keys: Keys) -> None:
        self._version = setting(keys, "checkpoint_format", "format", default="gptq").lower()
        require("checkpoint_format", self._version, list(_WORDS_OF_EIGHTS))
        require("is_marlin_format", setting(keys, "is_marlin_format", default=False), [False])
        require("pack_dtype", setting(keys, "pack_dtype", default="int32"), ["int32"])
        for name in ("rotation", "adapter"):
            require(name, keys.get(name) or None, [None])
        dynamic = keys.get("dynamic") or {}
        skipped = [f"re:{rule.removeprefix('-:')}" for rule in dynamic if rule.startswith("-:")]
        self._keys = keys
        self.base_name = keys.get("model_file_base_name") or f"gptq_model-4bit-{keys.get('group_size')}g"
        self._rules = {rule.removeprefix("+:"): keys | dynamic[rule] for rule in dynamic if not rule.startswith("-:")}
        overrides = {}
        for rule, each in self._rules.items():
            check_expression("dynamic", rule)
            with suppress(NotImplementedError):  # It may reach no layer. If it does, `read` refuses it.
                overrides[f"re:{rule}"] = QuantizationConfig(**_weights(each))
        self.config = QuantizationConfig(
            **_weights(keys), ignore=skip_list(skipped, head=not flag(keys, "lm_head", False)), overrides=overrides
        )

    def read(self, layer: StoredLayer) -> LinearW4:
        n, k = layer.shape
        keys = next((each for rule, each in self._rules.items() if re.match(rule, layer.name)), self._keys)
        symmetric, group_size, g_idx = _weights(keys)["symmetric"], group_size_of(keys), None
        qweight = layer.take("qweight", WORDS, (ceil_div(k, 8), n))
        scales = layer.take_scale("scales", (count_groups(k, group_size), n))
        qzeros = layer.take("qzeros", WORDS, (len(scales), ceil_div(n, 8)))
        reordered = flag(keys, "desc_act", False) and not flag(keys, "static_groups", False)
        if "g_idx" in layer or (reordered and len(scales) > 1):
            g_idx = layer.take("g_idx", INDICES, (k,))
        for version, word in _WORDS_OF_EIGHTS.items():
            if version != self._version and symmetric and (qzeros == word).all():
                raise ValueError(f"{layer.name}.qzeros is in checkpoint_format {version}, not {self._version}")
        v2 = self._version == "gptq_v2"
        return LinearW4.from_weight(W4Weight.from_gptq(qweight, qzeros, scales, g_idx, v2=v2, group_size=group_size))


def _weights(keys: Keys) -> Keys:
    require("bits", setting(keys, "bits", "w_bit", "wbits", default=4), [4])
    return {"group_size": group_size_of(keys) or 128, "symmetric": flag(keys, "sym", True)}
