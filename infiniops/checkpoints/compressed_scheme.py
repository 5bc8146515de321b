"""One of a compressed-tensors config's `config_groups`: how its layers' weights and activations are quantized."""

from dataclasses import dataclass
from typing import Self

from ..config import QuantizationConfig
from ..formats.block_scales import BLOCK
from ..utils.messages import plain_text
from .format import Keys, flag, require, require_blocks, setting, whole, word

CONFIG_KEY = "infiniops_config"
"""Beside `config_groups`, where other readers pass over it: the config that made a checkpoint of ours."""

_UNPACKED = ["int-quantized", "float-quantized", "naive-quantized"]
_GROUP_ORDER = ("group", "dynamic", "true")
_FLOAT_SCALES = ["float32", "float16", "bfloat16", "float64"]


@dataclass(frozen=True)
class Scheme:
    name: str
    """One of ours."""
    strategy: str
    """What a weight's scale covers: "tensor", "channel", "group" or "block"."""
    group_size: int = -1
    symmetric: bool = True
    act_order: bool = False
    static_input: bool = False
    symmetric_input: bool = True
    input_group: int = BLOCK
    """Under block scales. Where K leaves our last group of activations short, it is a size that divides K."""

    @classmethod
    def from_keys(cls, group: Keys, layout: str) -> Self:
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not weights:
            raise NotImplementedError(f"quantizing only the activations of {group.get('targets')} is not supported")
        require("output_activations", group.get("output_activations"), [None])
        require("weights.dynamic", setting(weights, "dynamic", default=False), [False])
        require("sub_block_structure", setting(weights, "sub_block_structure", "scale_block_structure"), [None])
        require("format", layout := word(group, "format", default=layout), ["pack-quantized", *_UNPACKED])
        require("weights' type", kind := _kind(weights), ["int4", "int8", "float8"])
        strategy, symmetric = _strategy(weights), flag(weights, "symmetric", True)
        strategies = ["tensor", "channel", *{"int4": ["group"], "int8": [], "float8": ["block"]}[kind]]
        if kind != "int4" and not inputs:
            raise NotImplementedError(f"weight-only {kind} (W8A16, with no input_activations) is not supported")
        require(f"{kind} weights' strategy", strategy, strategies)
        if kind != "int4":
            require(f"{kind} weights' format", layout, _UNPACKED)
            require(f"{kind} weights' symmetric", symmetric, [True])
        if strategy == "block":
            require_blocks(weights, "block_structure")
        group_size = whole(weights, "group_size") if strategy == "group" else -1
        if group_size is None or (group_size <= 0 and group_size != -1):
            raise ValueError(f"group_size must be a positive integer, got {group_size!r}")
        names = {"int4": "w4a8" if inputs else "w4a16", "int8": "w8a8", "float8": "fp8"}
        name = "fp8_block" if strategy == "block" else names[kind]
        act_order = plain_text(weights.get("actorder")) in _GROUP_ORDER
        return cls(name, strategy, group_size, symmetric, act_order, *(_read_inputs(inputs, name) if inputs else ()))

    def to_keys(self, targets: list[str]) -> Keys:
        four_bit, number = self.name.startswith("w4"), "float" if self.name.startswith("fp8") else "int"
        weights: Keys = {"num_bits": 4 if four_bit else 8, "type": number, "symmetric": self.symmetric}
        weights |= {"strategy": self.strategy, "dynamic": False, "actorder": "group" if self.act_order else None}
        inputs: Keys = {"num_bits": 8, "type": number, "symmetric": self.symmetric_input}
        inputs |= {"strategy": "tensor" if self.static_input else "token", "dynamic": not self.static_input}
        if self.strategy == "group":
            weights["group_size"] = self.group_size
        if self.strategy == "block":
            weights["block_structure"] = [BLOCK, BLOCK]
            inputs |= {} if self.static_input else {"strategy": "group", "group_size": self.input_group}
        return {
            "targets": targets,
            "format": "pack-quantized" if four_bit else f"{number}-quantized",
            "weights": weights,
            "input_activations": None if self.name == "w4a16" else inputs,
            "output_activations": None,
        }

    @property
    def config(self) -> QuantizationConfig:
        if not self.name.startswith("w4"):
            return QuantizationConfig(self.name)
        # Other sizes load only as the repeated scales of a wider group, whose size only the tensors tell.
        group_size = self.group_size if self.group_size == -1 or self.group_size % 16 == 0 else 128
        return QuantizationConfig(self.name, group_size, self.symmetric)


def cache_format(arguments: Keys | None) -> str | None:
    if not arguments:
        return None
    require("kv_cache_scheme's type", kind := _kind(arguments), ["float8", "int8"])
    return "fp8" if kind == "float8" else "int8"


def _read_inputs(inputs: Keys, name: str) -> tuple[bool, bool, int]:
    """The last three fields of a `Scheme`."""
    what = f"with {name} weights, input_activations'"
    dynamic, symmetric = setting(inputs, "dynamic", default=False), flag(inputs, "symmetric", True)
    require(f"{what} type", _kind(inputs), ["float8" if name.startswith("fp8") else "int8"])
    require(f"{what} dynamic", dynamic, [True] if name == "w4a8" else [True, False])
    require(f"{what} symmetric", symmetric, [True, False] if name == "w8a8" else [True])
    if dynamic:  # The scales that are found at run time would be rounded to it.
        scale_dtype = word(inputs, "scale_dtype", default="float32").removeprefix("torch.")
        require(f"{what} scale_dtype", scale_dtype, _FLOAT_SCALES)
    if dynamic and name == "fp8_block":
        require(f"{what} strategy", _strategy(inputs), ["group"])
        return False, symmetric, whole(inputs, "group_size") or 0
    require(f"{what} strategy", _strategy(inputs), ["token", "tensor"] if dynamic else ["tensor"])
    return not dynamic, symmetric, BLOCK


def _kind(arguments: Keys) -> str:
    return word(arguments, "type", default="int") + str(whole(arguments, "num_bits", default=8))


def _strategy(arguments: Keys) -> str:
    implied = {None: "tensor", -1: "channel"}.get(whole(arguments, "group_size"), "group")
    return word(arguments, "strategy", default=implied)
