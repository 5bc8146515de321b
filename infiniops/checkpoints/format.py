"""What the formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from ..config import QuantizationConfig
from ..formats.block_scales import BLOCK
from ..nn import QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.messages import brief, plain_text, truth, whole_number
from .stored_layer import StoredLayer

Keys = dict[str, Any]
"""A JSON object."""

_TRANSFORMS = ("rotation", "rotation_config", "hadamard_config", "transform_config", "adapter", "moe_sparsity_config")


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
    return truth(name, setting(keys, name, default=default))


def whole(keys: Keys, *spellings: str, default: int | None = None) -> int | None:
    value = setting(keys, *spellings, default=default)
    if value is not None and whole_number(value) is None:
        raise ValueError(f"{spellings[0]} must be a whole number, got {brief(value)}")
    return whole_number(value)


def word(keys: Keys, *spellings: str, default: str) -> str:
    """In lower case."""
    if not isinstance(value := setting(keys, *spellings, default=default), str):
        raise ValueError(f"{spellings[0]} must be a string, got {brief(value)}")
    return plain_text(value)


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
        raise NotImplementedError(f"{name} = {json.dumps(value)[:200]} is not supported, only {others}")


def require_blocks(keys: Keys, name: str) -> None:
    """Early writers spelled them "128x128"."""
    blocks = keys.get(name)
    sizes = blocks.split("x") if isinstance(blocks, str) else blocks
    require(name, list(map(whole_number, sizes)) if isinstance(sizes, list) else sizes, [[BLOCK, BLOCK]])


def refuse_transforms(keys: Keys) -> None:
    """Any writer may add one of these to its format, and none shows in the layers' tensors."""
    for name in _TRANSFORMS:
        if keys.get(name):
            raise NotImplementedError(f"{name} = {brief(keys[name])} changes what layers compute, and is not supported")


def check_agreed(spellings: Sequence[str], *files: Keys) -> None:
    """Writers give some settings under two names and in two files."""
    values = {word(keys, name, default="") for keys in files for name in spellings} - {""}
    if len(values) > 1:
        raise ValueError(f"the settings disagree on {', or '.join(spellings)}: {' and '.join(sorted(values))}")


def skip_list(skipped: Sequence[str], *, head: bool = True) -> tuple[str, ...]:
    """As `QuantizationConfig.ignore`. The head is in floating point even where no list names it."""
    return tuple(dict.fromkeys([*["lm_head"] * head, *skipped]))


def group_size_of(keys: Keys) -> int | None:
    require_group_size(size := whole(keys, "group_size", "q_group_size"))
    return size


def require_group_size(size: int | None) -> None:
    if size is not None and size != -1 and (size <= 0 or size % 16):
        raise NotImplementedError(f"group_size = {size} is not supported, only -1 or a multiple of 16")


def count_groups(k: int, group_size: int | None) -> int | str:
    """As a size in a `Shape`: any will do if the settings give no group size."""
    return "groups" if group_size is None else 1 if group_size == -1 else ceil_div(k, group_size)
