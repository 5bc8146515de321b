"""Reads and checks single values in a checkpoint's settings.

Libraries spell the same setting differently, so each getter takes all of its spellings and uses the first one present.
"""

import re
from collections.abc import Sequence
from typing import Any

from ...formats.block_scales import BLOCK
from ...utils.messages import brief, plain_text, require_supported, truth, whole_number
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme, require_group_size

_TRANSFORMS = ("rotation", "rotation_config", "hadamard_config", "transform_config", "adapter", "moe_sparsity_config")


def get_value(keys: JsonObject, *spellings: str, default: Any = None) -> Any:
    """A key that is null has its default, as if it were left out."""
    return next((keys[name] for name in spellings if keys.get(name) is not None), default)


def get_bool(keys: JsonObject, name: str, default: bool) -> bool:
    return truth(name, get_value(keys, name, default=default))


def get_int(keys: JsonObject, *spellings: str, default: int | None = None) -> int | None:
    value = get_value(keys, *spellings, default=default)
    if value is not None and whole_number(value) is None:
        raise ValueError(f"{spellings[0]} must be a whole number, got {brief(value)}")
    return whole_number(value)


def get_str(keys: JsonObject, *spellings: str, default: str) -> str:
    """The result is in lower case."""
    if not isinstance(value := get_value(keys, *spellings, default=default), str):
        raise ValueError(f"{spellings[0]} must be a string, got {brief(value)}")
    return plain_text(value)


def get_names(keys: JsonObject, *spellings: str) -> list[str]:
    """Return a list of layer names or patterns. A single string counts as a list of one."""
    value = get_value(keys, *spellings, default=[])
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in listed):
        raise ValueError(f"{spellings[0]} must be a list of names, got {brief(value)}")
    return listed


def get_group_size(keys: JsonObject) -> int | None:
    require_group_size(size := get_int(keys, "group_size", "q_group_size"))
    return size


def ignore_list(skipped: Sequence[str], *, head: bool = True) -> list[str]:
    """Turn a skip list into `QuantizationConfig.ignore`. Libraries leave the head unquantized without listing it."""
    return list(dict.fromkeys([*["lm_head"] * head, *map(str.strip, skipped)]))


def require_block_size(keys: JsonObject, name: str) -> None:
    """Early checkpoints spell the size as the string "128x128"."""
    blocks = keys.get(name)
    sizes = blocks.split("x") if isinstance(blocks, str) else blocks
    require_supported(name, list(map(whole_number, sizes)) if isinstance(sizes, list) else sizes, [[BLOCK, BLOCK]])


def get_bits(keys: JsonObject) -> int | None:
    return get_int(keys, "bits", "w_bit", "wbits", default=4)


def layer_pattern(path: str) -> str:
    """The config's pattern for a layer that the settings name. One serves all its experts, which are stored alike."""
    return re.sub(r"(?<=\.experts\.)\d+(?=\.)", "*", path)


def integer_scheme(keys: JsonObject, layout: str, symmetric: bool, act_order: bool = False) -> LayerScheme:
    """AWQ and GPTQ store other number types, word sizes and scale conventions under the same tensor names."""
    require_supported("bits", bits := get_bits(keys), [4] if layout == "awq" else [4, 8])
    require_supported("data_type", get_str(keys, "data_type", default="int"), ["int", "int_sym", "int_asym"])
    require_supported("act_bits", get_int(keys, "act_bits", default=16), [16, 32])
    require_supported("pack_dtype", get_str(keys, "pack_dtype", default="int32").removeprefix("torch."), ["int32"])
    require_supported("super_bits", keys.get("super_bits"), [None])
    group_size = get_group_size(keys)
    strategy = "channel" if group_size == -1 else "group"
    return LayerScheme(f"w{bits}a16", strategy, group_size, symmetric, act_order, layout=layout)


def refuse_transforms(keys: JsonObject) -> None:
    """A rotation or an adapter can be added to any format, and does not show in the layers' tensors."""
    for name in _TRANSFORMS:
        if keys.get(name):
            raise NotImplementedError(f"{name} = {brief(keys[name])} changes what layers compute, and is not supported")


def check_consistent(spellings: Sequence[str], *files: JsonObject) -> None:
    """Check that a setting has the same value under each of its names and in each file."""
    values = {get_str(keys, name, default="") for keys in files for name in spellings} - {""}
    if len(values) > 1:
        raise ValueError(f"the settings disagree on {', or '.join(spellings)}: {' and '.join(sorted(values))}")
