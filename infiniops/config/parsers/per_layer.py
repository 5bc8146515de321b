"""The per-layer settings that GPTQModel and auto-round add to the AWQ, GPTQ and fp8 formats."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from ...utils.settings_file import JsonObject
from ..patterns import check_expressions
from ..schemes import LayerNames, LayerScheme
from .base import Parser
from .values import get_bool, ignore_list, refuse_transforms


class PerLayerParser(Parser):
    """`dynamic` overrides the keys of the layers that a regular expression matches, and `extra_config` of a named one.

    A `dynamic` rule that starts with `-:` leaves its layers in floating point.
    """

    def __init__(self, keys: JsonObject, skipped: Sequence[str] = ()) -> None:
        dynamic = {} if isinstance(keys.get("dynamic"), bool | None) else keys["dynamic"]
        skipped = [*skipped, *(f"re:{rule.removeprefix('-:')}" for rule in dynamic if rule.startswith("-:"))]
        self._keys = keys
        self._rules = {rule.removeprefix("+:"): dynamic[rule] for rule in dynamic if not rule.startswith("-:")}
        check_expressions("dynamic", list(self._rules))
        overrides = {}
        for rule, changes in self._rules.items():
            with suppress(NotImplementedError):  # The rule may match no layer. If it does, `scheme_of` refuses it.
                overrides[f"re:{rule}"] = self._parse(keys | changes).config_arguments
        ignore = ignore_list(skipped, head=not get_bool(keys, "lm_head", False))
        self.config_arguments = self._parse(keys).config_arguments | {"ignore": ignore, "overrides": overrides}

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        by_rule: JsonObject = next((changes for rule, changes in self._rules.items() if re.match(rule, layer.name)), {})
        keys = self._keys | (self._keys.get("extra_config") or {}).get(layer.name, {}) | by_rule
        refuse_transforms(keys)
        return self._parse(keys)

    @abstractmethod
    def _parse(self, keys: JsonObject) -> LayerScheme:
        """Return the scheme of a layer that has these keys, or raise `NotImplementedError` if it is not supported."""
