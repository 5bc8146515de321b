"""The settings of auto-round's own format, whose tensors are packed as GPTQ's or as AWQ's."""

import re
from contextlib import suppress

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..patterns import check_expressions
from ..schemes import LayerNames, LayerScheme
from .base import Parser
from .values import get_bool, get_int, get_str, ignore_list, integer_scheme, layer_pattern, refuse_transforms

_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
}
_PATH = re.compile(r"[\w.]+")


class AutoRoundParser(Parser):
    """`extra_config` changes the keys of a layer, by its path or else by the first regular expression found in that.

    An entry with 16 bits or more leaves its layers in floating point.
    """

    def __init__(self, keys: JsonObject) -> None:
        extra: dict[str, JsonObject] = keys.get("extra_config") or {}
        floats = [key for key, changes in extra.items() if (get_int(changes, "bits") or 0) >= 16]
        check_expressions("extra_config", [key for key in extra if not _PATH.fullmatch(key)])
        self._keys = keys
        self._extra = {key: extra[key] for key in extra.keys() - floats}
        self._expressions = [key for key in extra if key in self._extra and not _PATH.fullmatch(key)]
        overrides = {}
        for key in (*sorted(self._extra.keys() - self._expressions), *self._expressions):
            with suppress(NotImplementedError):  # The entry may match no layer. If it does, `scheme_of` refuses it.
                overrides[_pattern(key)] = _parse(keys | extra[key]).config_arguments
        ignore = ignore_list([*map(_pattern, floats)], head="lm_head" not in self._extra)
        self.config_arguments = _parse(keys).config_arguments | {"ignore": ignore, "overrides": overrides}

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        names = (layer.name, layer.module_name)
        found = [name for name in names if name in self._extra]
        found = found or [key for key in self._expressions if any(re.search(key, name) for name in names)]
        return _parse(self._keys | (self._extra[found[0]] if found else {}))


def _pattern(key: str) -> str:
    return layer_pattern(key) if _PATH.fullmatch(key) else f"re:.*(?:{key})"


def _parse(keys: JsonObject) -> LayerScheme:
    """Early versions call the packing `backend`."""
    refuse_transforms(keys)
    packing = get_str(keys, "packing_format", "backend", default="auto")
    scheme = integer_scheme(keys, _LAYOUTS.get(packing, packing), get_bool(keys, "sym", True))
    require_supported("packing_format", packing, list(_LAYOUTS))
    return scheme
