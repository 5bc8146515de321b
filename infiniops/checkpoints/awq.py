"""AutoAWQ's GEMM format."""

from ..config import QuantizationConfig
from ..nn import LinearW4
from ..w4_weight import W4Weight
from .format import Format, Keys, count_groups, group_size_of, names, require, setting, skip_list
from .stored_layer import WORDS, StoredLayer


class AWQ(Format):
    def __init__(self, keys: Keys) -> None:
        require("bits", setting(keys, "bits", "w_bit", default=4), [4])
        require("zero_point", setting(keys, "zero_point", default=True), [True])
        for name in ("version", "format", "checkpoint_format"):  # The other layouts have the same tensor names.
            require(name, setting(keys, name, default="gemm").lower(), ["gemm"])
        if keys.get("backend") == "llm-awq":
            raise NotImplementedError('backend = "llm-awq" is not supported, only the "gemm" layout')
        self._group_size = group_size_of(keys)
        skipped = [f"*{part}*" for part in names(keys, "modules_to_not_convert") if part != "lm_head"]
        self.config = QuantizationConfig("w4a16", self._group_size or 128, ignore=skip_list(skipped))

    def read(self, layer: StoredLayer) -> LinearW4:
        n, k = layer.shape
        if self._group_size and self._group_size < k and k % self._group_size:
            raise ValueError(f"group_size = {self._group_size} does not divide the {k} inputs, as AWQ's must")
        qweight = layer.take("qweight", WORDS, (k, n // 8))
        scales = layer.take_scale("scales", (count_groups(k, self._group_size), n))
        qzeros = layer.take("qzeros", WORDS, (len(scales), n // 8))
        return LinearW4.from_weight(W4Weight.from_awq(qweight, qzeros, scales))
