"""Parses and writes the settings of compressed-tensors, the format of llm-compressor and of `hf.save`."""

import re
from collections import defaultdict
from typing import Any

from ...utils.messages import require_supported
from ...utils.settings_file import JsonObject
from ..patterns import check_patterns
from ..schemes import LayerNames, LayerScheme
from .base import CONFIG_KEY, Parser
from .config_groups import parse_config_group, parse_kv_cache_scheme, write_config_group
from .values import get_names, get_value

_GUARD_TARGET = "re:(?!)transformers_cannot_read_these_experts"
"""The target of a config group that makes `transformers` raise an error for experts that it would misread.

It decodes all experts by the first group with an expression that mentions them, and fails if that has zero points.
The expression matches no name, so readers that match targets, as vLLM does, never use the group.
"""

FUSED_MARK = "re:(?#fused)"
"""Starts a target that `hf.save` adds for layers that vLLM fuses. The model has only their parts."""

_ATTENTION = re.compile(r"(attention|self_attn|\.attn)\$?$", re.IGNORECASE)


class CompressedTensorsParser(Parser):
    def __init__(self, keys: JsonObject) -> None:
        sparsity = get_value(keys.get("sparsity_config") or {}, "format", default="dense")
        require_supported("sparsity_config's format", sparsity, ["dense"])
        groups = [group for group in (keys.get("config_groups") or {}).values() if not _is_for_attention(group)]
        groups = [group for group in groups if group.get("targets") != [_GUARD_TARGET]]
        schemes = [parse_config_group(group, get_value(keys, "format", default="dense")) for group in groups]
        targets: dict[str, LayerScheme] = {}
        for group, scheme in zip(groups, schemes, strict=True):
            if group.get("targets") is None:
                raise ValueError("one of the config_groups has no targets")
            targets |= dict.fromkeys(_unfused_names(group, "targets"), scheme)
        self._targets = {target: targets[target] for target in sorted(targets, key=lambda each: ("re:" in each, each))}
        self._ignore = _unfused_names(keys, "ignore")
        check_patterns("targets", list(targets))
        check_patterns("ignore", self._ignore)
        self.kv_cache = parse_kv_cache_scheme(keys.get("kv_cache_scheme"))
        own_config = keys.get(CONFIG_KEY)
        self.config_arguments = {**own_config} if own_config else self._infer_config_arguments()

    def scheme_of(self, layer: LayerNames) -> LayerScheme:
        """Like compressed-tensors, try paths, then regular expressions, then classes, each in alphabetical order."""
        paths, classes = (layer.name, layer.module_name), (layer.class_name, "Linear", "Module")
        if not any(target in classes or _matches(target, paths) for target in self._ignore):
            for names in (paths, classes):
                for target, scheme in self._targets.items():
                    if _matches(target, names):
                        return scheme
        raise ValueError(f"{layer.name} is stored quantized, but `ignore` has it or no `targets` do")

    def act_order_key(self, layer: LayerNames) -> LayerScheme:
        """Each config group has its own `actorder`."""
        return self.scheme_of(layer)

    def _infer_config_arguments(self) -> dict[str, Any]:
        """The scheme for "Linear", or else the commonest, is the default. The other targets become overrides."""
        configs = {target: scheme.config_arguments for target, scheme in self._targets.items()}
        if not configs:
            return {"ignore": ["*"]}
        default = configs.pop("Linear", None) or max(configs.values(), key=list(configs.values()).count)
        # The first override wins, so a target with the default scheme stays if an expression that differs follows it.
        differing = [index for index, target in enumerate(configs) if "re:" in target and configs[target] != default]
        last = max(differing, default=0)
        overrides = {
            target: each for index, (target, each) in enumerate(configs.items()) if each != default or index < last
        }
        return default | {"ignore": self._ignore, "overrides": overrides}


def write_settings(
    schemes: dict[str, LayerScheme],
    float_layers: list[str],
    head: str | None,
    config: JsonObject | None,
    guarded: bool = False,
) -> JsonObject:
    """Return the `quantization_config` of config.json.

    Args:
        schemes: the scheme of each quantized layer.
        float_layers: the linear layers that are in floating point.
        head: the name of the output embeddings.
        config: `to_dict()` of the `QuantizationConfig` that quantized the model, if it still describes it.
        guarded: whether `transformers` must be stopped from reading the experts.
    """
    targets: dict[LayerScheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        targets[scheme].append(name)
    # vLLM may match a fused layer by its class before its parts' paths, and its head is not a Linear.
    by_class = len(targets) == 1 and head not in schemes
    groups = [write_config_group(scheme, ["Linear"] if by_class else names) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    if guarded:
        groups.insert(0, write_config_group(LayerScheme("w4a16", "channel", -1, symmetric=False), [_GUARD_TARGET]))
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": float_layers,
        "kv_cache_scheme": None,
        CONFIG_KEY: config and config | {"kv_cache": None},
    }


def _unfused_names(keys: JsonObject, key: str) -> list[str]:
    return [name for name in get_names(keys, key) if not name.startswith(FUSED_MARK)]


def _is_for_attention(group: JsonObject) -> bool:
    """Such a group describes scales for queries, keys and values, which our attention does not need."""
    return not group.get("weights") and all(map(_ATTENTION.search, get_names(group, "targets")))


def _matches(target: str, names: tuple[str, ...]) -> bool:
    if target.startswith("re:"):
        return any(re.match(target.removeprefix("re:"), name) for name in names)
    return target in names
