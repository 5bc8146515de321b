"""What the formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from ..config import QuantizationConfig
from ..nn import QuantizedLinear
from ..planning import ceil_div
from ..spelling import brief
from .stored_layer import StoredLayer

Keys = dict[str, Any]
"""A JSON object."""


class Format(ABC):
    """Made from a checkpoint's settings, and refuses there any that our layers cannot serve."""

    config: QuantizationConfig
    base_name = "model"
    """What the file of weights is called, if not model.safetensors."""

    def scheme_of(self, layer: StoredLayer) -> Hashable:
        """Equal for the layers that share their settings, and so are all in act-order or all not."""
        return None

    @abstractmethod
    def read(self, layer: StoredLayer) -> QuantizedLinear: ...


def setting(keys: Keys, *spellings: str, default: Any = None) -> Any:
    """Writers leave a key out, or write null, for its default."""
    return next((keys[name] for name in spellings if keys.get(name) is not None), default)


def flag(keys: Keys, name: str, default: bool) -> bool:
    """The string "false" would pass for true."""
    if (value := setting(keys, name, default=default)) not in (True, False):
        raise ValueError(f"{name} must be true or false, without quotes, got {brief(value)}")
    return bool(value)


def names(keys: Keys, *spellings: str) -> list[str]:
    """A list of layers' names or patterns. One may stand without a list round it."""
    value = setting(keys, *spellings, default=[])
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in listed):
        raise ValueError(f"{spellings[0]} must be a list of names, got {brief(value)}")
    return listed


def require(name: str, value: object, served: Sequence[object]) -> None:
    if value not in served:
        others = " or ".join(map(json.dumps, served))
        raise NotImplementedError(f"{name} = {json.dumps(value)} is not supported, only {others}")


def skip_list(skipped: Sequence[str], *, head: bool = True) -> tuple[str, ...]:
    """As `QuantizationConfig.ignore`. The head is in floating point even where no list names it."""
    return tuple(dict.fromkeys([*["lm_head"] * head, *skipped]))


def group_size_of(keys: Keys) -> int | None:
    size: int | None = setting(keys, "group_size", "q_group_size")
    if not isinstance(size, int | None):
        raise ValueError(f"group_size must be a whole number, without quotes, got {brief(size)}")
    require_group_size(size)
    return size


def require_group_size(size: int | None) -> None:
    if size is not None and size != -1 and (size <= 0 or size % 16):
        raise NotImplementedError(f"group_size = {size} is not supported, only -1 or a multiple of 16")


def count_groups(k: int, group_size: int | None) -> int | str:
    """As a size in a `Shape`: any will do if the settings give no group size."""
    return "groups" if group_size is None else 1 if group_size == -1 else ceil_div(k, group_size)
