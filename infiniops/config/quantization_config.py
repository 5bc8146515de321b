"""`QuantizationConfig`, which chooses a scheme for each of a model's linear layers."""

import json
import os
import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import MappingProxyType
from typing import Any

import yaml

from ..utils.messages import brief, plain_text, truth, unknown, whole_number
from ..utils.paths import expand_path
from ..utils.settings_file import is_json, read_settings_file
from ..utils.weight_checks import check_group_size
from .checkpoint_settings import CheckpointSettings, prefix_errors, read_checkpoint_settings
from .patterns import check_patterns, matches
from .schemes import DEFAULT_GROUP_SIZE, FIXED_GROUP_SIZES, KV_CACHES, SCHEMES

MAX_OVERRIDES = 10_000


class _Default(str):
    """Marks the default scheme, to tell a config that leaves its scheme out from one that names the same scheme."""


@dataclass(frozen=True)
class QuantizationConfig:
    """A frozen choice of scheme for a model's linear layers.

    A pattern is a module's full name, its last parts, a glob, or `re:` and a regular expression that matches from the
    start of the name. It also covers the modules inside the one that it matches.

    Args:
        scheme: "w8a8", "fp8", "fp8_block", "w4a16", "w4a8", "w8a16", "fp8a16", "mxfp4" or "nvfp4".
        group_size: for w4a16, w4a8 and w8a16, a multiple of 16, or -1 for whole rows.
        symmetric: for the same three, whether to do without zero points.
        kv_cache: None, "fp8" or "int8".
        ignore: patterns of the layers that stay in floating point.
        overrides: pattern to the config, preset or changed keys for those layers. The first match wins.
    """

    scheme: str = _Default("w4a16")
    group_size: int = DEFAULT_GROUP_SIZE
    symmetric: bool = False
    kv_cache: str | None = None
    ignore: Sequence[str] = ("lm_head",)
    overrides: Mapping[str, "QuantizationConfig"] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        weights = {
            "scheme": _choice("scheme", self.scheme, SCHEMES) if self.names_scheme else self.scheme,
            "group_size": _group_size(self.group_size),
            "symmetric": truth("symmetric", self.symmetric),
        }
        _check_fixed_group_size(weights["scheme"], weights["group_size"])
        rest = {
            "kv_cache": _kv_cache(self.kv_cache),
            "ignore": _patterns("ignore", _split_at_commas(self.ignore)),
            "overrides": _overrides(self.overrides, weights),
        }
        for name, value in (weights | rest).items():
            object.__setattr__(self, name, value)

    @property
    def names_scheme(self) -> bool:
        """Whether the scheme was given. If it was not, a quantized checkpoint may keep its own."""
        return not isinstance(self.scheme, _Default)

    @classmethod
    def load(cls, source: "ConfigLike") -> "QuantizationConfig":
        """Read a preset by name, a YAML or JSON file with the constructor's keys, or a quantized model's folder.

        A `QuantizationConfig` is returned as it is.
        """
        if isinstance(source, QuantizationConfig):
            return source
        if not isinstance(source, str | os.PathLike):
            raise TypeError(
                f"config must be a QuantizationConfig, a preset's name or a file, got {type(source).__name__}"
            )
        if isinstance(source, str) and plain_text(source) in SCHEMES:
            return _preset(plain_text(source))
        path = Path(expand_path("the config", source))
        if path.is_dir():
            return _from_folder(path)
        if not path.exists():
            if path.suffix or len(path.parts) > 1:
                raise FileNotFoundError(f"there is no config file {path}")
            raise ValueError(unknown("preset", str(source), SCHEMES))
        try:
            return _from_mapping(read_settings_file(path), {})
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def from_checkpoint(cls, settings: CheckpointSettings) -> "QuantizationConfig | None":
        """The config that a checkpoint's quantization settings amount to, or None if it has no such settings."""
        if settings.parser is None:
            return None
        arguments: dict[str, Any] = {**settings.parser.config_arguments, "kv_cache": settings.kv_cache}
        with prefix_errors(settings.source):
            return cls(**arguments)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON if the name ends in .json, and YAML otherwise."""
        path, keys = Path(expand_path("the config's path", path)), self.to_dict()
        text = json.dumps(keys, indent=2) + "\n" if is_json(path.name) else yaml.safe_dump(keys, sort_keys=False)
        path.write_text(text, encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        overrides = {pattern: config.to_dict() for pattern, config in (self.overrides or {}).items()}
        return vars(self) | {"scheme": str(self.scheme), "ignore": list(self.ignore), "overrides": overrides or None}

    def for_layer(self, name: str) -> "QuantizationConfig | None":
        """The config that governs a layer, or None if it stays in floating point."""
        if any(matches(pattern, name) for pattern in self.ignore):
            return None
        return next((config for pattern, config in (self.overrides or {}).items() if matches(pattern, name)), self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments and a flag for the default scheme, so that no private class is named."""
        return type(self), tuple(self.to_dict().values()), None if self.names_scheme else {"names_scheme": False}

    def __setstate__(self, state: dict[str, bool]) -> None:
        if not state["names_scheme"]:
            object.__setattr__(self, "scheme", _Default(self.scheme))


ConfigLike = QuantizationConfig | str | os.PathLike[str]


def _from_folder(folder: Path) -> QuantizationConfig:
    settings = read_checkpoint_settings(str(folder), lambda name: folder / name if (folder / name).exists() else None)
    if (config := QuantizationConfig.from_checkpoint(settings)) is None:
        raise ValueError(f"{folder} has no quantization settings: it is not a quantized model")
    return config


@cache
def _preset(name: str) -> QuantizationConfig:
    """A scheme needs a file only where its preset differs from the defaults."""
    path = files("infiniops_configs.presets") / f"{name}.yaml"
    return _from_mapping(read_settings_file(path), {}) if path.is_file() else QuantizationConfig(name)


def _from_mapping(keys: object, inherited: dict[str, Any]) -> QuantizationConfig:
    if not isinstance(keys, Mapping):
        raise ValueError(f"expected keys with values, such as 'scheme: w4a16', got {brief(keys)}")
    if "model_type" in keys:
        raise ValueError("it is a model's config; for a quantized model's settings, give its folder")
    valid, arguments = [each.name for each in fields(QuantizationConfig)], {}
    for key, value in keys.items():
        if (name := re.sub("[- ]", "_", plain_text(key))) not in valid:
            raise ValueError(unknown("key", key, valid))
        if name in arguments:
            raise ValueError(f"the key {name!r} appears twice")
        arguments[name] = value
    return QuantizationConfig(**inherited | arguments)


def _choice(key: str, value: object, valid: Collection[str]) -> str:
    if plain_text(value) not in valid:
        raise ValueError(unknown(key, value, valid))
    return plain_text(value)


def _kv_cache(value: object) -> str | None:
    """ "false" means no quantization too, because YAML reads `off` and `no` as false."""
    if plain_text(value) in ("none", "null", "false", ""):
        return None
    return _choice("kv_cache", value, ("none", *KV_CACHES))


def _group_size(value: Any) -> int:
    size = whole_number(value) or value
    check_group_size("QuantizationConfig", size)
    return int(size)


def _check_fixed_group_size(scheme: Any, size: Any) -> None:
    if size not in (DEFAULT_GROUP_SIZE, fixed := FIXED_GROUP_SIZES.get(scheme, size)):
        covers = "a whole row" if fixed == -1 else f"{fixed} inputs"
        raise ValueError(f"group_size={size} does not apply to {scheme}, whose scales cover {covers}; leave it out")


def _split_at_commas(value: object) -> object:
    """YAML reads `ignore: lm_head, gate` as one string. Commas in a regular expression or in brackets are kept."""
    if not isinstance(value, str) or "re:" in value or "[" in value:
        return value
    return [part for part in value.split(",") if part.strip()]


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    patterns = () if value is None else tuple(value) if isinstance(value, list | tuple | set) else (value,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{key} must hold patterns as strings, got {brief(pattern)}")
    patterns = tuple(pattern.strip() for pattern in patterns)
    check_patterns(key, patterns)
    return patterns


def _overrides(value: Any, inherited: dict[str, Any]) -> Mapping[str, QuantizationConfig] | None:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"overrides must map patterns to configs, got {brief(value)}")
    if not value:
        return None
    if len(value) > MAX_OVERRIDES:
        raise ValueError(f"overrides may hold {MAX_OVERRIDES:,} patterns, and has {len(value):,}")
    configs = OrderedDict()  # The first match wins, so configs that differ in order are not equal.
    for pattern, override in zip(_patterns("overrides", list(value)), value.values(), strict=True):
        try:
            configs[pattern] = _override(override, inherited)
        except ValueError as error:
            raise ValueError(f"overrides, {brief(pattern)}: {error}") from None
    return MappingProxyType(configs)


def _override(value: Any, inherited: dict[str, Any]) -> QuantizationConfig:
    if isinstance(value, str):
        value = _preset(_choice("preset", value, SCHEMES))
    if isinstance(value, Mapping) and plain_text(value.get("scheme")) in FIXED_GROUP_SIZES:
        inherited = {}
    config = value if isinstance(value, QuantizationConfig) else _from_mapping(value, inherited)
    if config.overrides or config.kv_cache or config.ignore not in ((), QuantizationConfig.ignore):
        raise ValueError("an override sets only scheme, group_size and symmetric; the other keys belong at the top")
    return config
