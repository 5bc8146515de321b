"""What the formats of GPTQModel and auto-round share: settings that differ from layer to layer."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..config import QuantizationConfig
from ..config.patterns import check_expressions
from ..nn import QuantizedLinear
from .format import Format, Keys, flag, refuse_transforms, require, skip_list, whole, word
from .stored_layer import StoredLayer


class FormatWithRules(Format):
    """`dynamic` changes the keys of the layers that an expression matches, and `extra_config` those of a named one."""

    def __init__(self, keys: Keys, skipped: Sequence[str] = ()) -> None:
        dynamic = {} if isinstance(keys.get("dynamic"), bool | None) else keys["dynamic"]
        skipped = [*skipped, *(f"re:{rule.removeprefix('-:')}" for rule in dynamic if rule.startswith("-:"))]
        self._keys = keys
        self._rules = {rule.removeprefix("+:"): dynamic[rule] for rule in dynamic if not rule.startswith("-:")}
        check_expressions("dynamic", list(self._rules))
        overrides = {}
        for rule, changes in self._rules.items():
            with suppress(NotImplementedError):  # It may reach no layer. If it does, `read` refuses it.
                overrides[f"re:{rule}"] = self._config_of(keys | changes)
        ignore = skip_list(skipped, head=not flag(keys, "lm_head", False))
        self.config = replace(self._config_of(keys), ignore=ignore, overrides=overrides)

    def read(self, layer: StoredLayer) -> QuantizedLinear:
        by_rule: Keys = next((changes for rule, changes in self._rules.items() if re.match(rule, layer.name)), {})
        keys = self._keys | (self._keys.get("extra_config") or {}).get(layer.name, {}) | by_rule
        refuse_transforms(keys)
        return self._read(layer, keys, self._config_of(keys))

    @abstractmethod
    def _config_of(self, keys: Keys) -> QuantizationConfig:
        """The scheme of the layers with these keys. It refuses what we do not serve."""

    @abstractmethod
    def _read(self, layer: StoredLayer, keys: Keys, config: QuantizationConfig) -> QuantizedLinear: ...


def require_w4a16(keys: Keys) -> None:
    """Other number types, word sizes and scale conventions are stored under the same tensor names."""
    require("bits", whole(keys, "bits", "w_bit", "wbits", default=4), [4])
    require("data_type", word(keys, "data_type", default="int"), ["int", "int_sym", "int_asym"])
    require("act_bits", whole(keys, "act_bits", default=16), [16, 32])
    require("pack_dtype", word(keys, "pack_dtype", default="int32").removeprefix("torch."), ["int32"])
    require("super_bits", keys.get("super_bits"), [None])
