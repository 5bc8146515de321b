"""Converts between one of compressed-tensors' `config_groups` and a `LayerScheme`."""

from dataclasses import replace

from ...formats.block_scales import BLOCK
from ...utils.messages import plain_text, require_supported
from ...utils.settings_file import JsonObject
from ..schemes import LayerScheme, fp4_scheme
from .values import get_bool, get_int, get_str, get_value, require_block_size

_UNPACKED_FORMATS = ["int-quantized", "float-quantized", "naive-quantized"]
_FP4_FORMATS = {"mxfp4-pack-quantized": "mxfp4", "nvfp4-pack-quantized": "nvfp4"}
_WEIGHT_ONLY = {"int4": "w4a16", "int8": "w8a16", "float8": "fp8a16"}
_WITH_ACTIVATIONS = {"int4": "w4a8", "int8": "w8a8", "float8": "fp8"}
_PACKED = ("w4a16", "w4a8", "w8a16")
_WRITTEN = {
    "w8a8": ("int", 8, "int-quantized"),
    "fp8": ("float", 8, "float-quantized"),
    "fp8_block": ("float", 8, "float-quantized"),
    "w4a16": ("int", 4, "pack-quantized"),
    "w4a8": ("int", 4, "pack-quantized"),
    "w8a16": ("int", 8, "pack-quantized"),
    "fp8a16": ("float", 8, "naive-quantized"),
    "mxfp4": ("float", 4, "mxfp4-pack-quantized"),
    "nvfp4": ("float", 4, "nvfp4-pack-quantized"),
}
"""The weights' type, their number of bits and the format that each scheme is written with."""
_FP4_SCALES = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}
_ACT_ORDER_VALUES = ("group", "dynamic", "true")
_FLOAT_SCALES = ["float32", "float16", "bfloat16", "float64"]


def parse_config_group(group: JsonObject, default_format: str) -> LayerScheme:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        raise NotImplementedError(f"quantizing only the activations of {group.get('targets')} is not supported")
    require_supported("output_activations", group.get("output_activations"), [None])
    require_supported("weights.dynamic", get_value(weights, "dynamic", default=False), [False])
    sub_blocks = get_value(weights, "sub_block_structure", "scale_block_structure")
    require_supported("sub_block_structure", sub_blocks, [None])
    packing = get_str(group, "format", default=default_format)
    require_supported("format", packing, ["pack-quantized", *_UNPACKED_FORMATS, *_FP4_FORMATS])
    if packing in _FP4_FORMATS:
        return _parse_fp4(weights, packing)
    require_supported(f"{packing} weights' type", kind := _number_type(weights), ["int4", "int8", "float8"])
    strategy, symmetric = _strategy(weights), get_bool(weights, "symmetric", True)
    name = (_WITH_ACTIVATIONS if inputs else _WEIGHT_ONLY)[kind]
    has_groups = name in _PACKED
    strategies = ["tensor", "channel", *["group"] * has_groups, *["block"] * (name == "fp8")]
    require_supported(f"{name} weights' strategy", strategy, strategies)
    if not has_groups:
        require_supported(f"{name} weights' format", packing, _UNPACKED_FORMATS)
        require_supported(f"{name} weights' symmetric", symmetric, [True])
    if strategy == "block":
        require_block_size(weights, "block_structure")
    group_size = get_int(weights, "group_size") if strategy == "group" else -1
    if group_size is None or (group_size <= 0 and group_size != -1):
        raise ValueError(f"group_size must be a positive integer, got {group_size!r}")
    act_order = plain_text(weights.get("actorder")) in _ACT_ORDER_VALUES
    scheme = LayerScheme("fp8_block" if strategy == "block" else name, strategy, group_size, symmetric, act_order)
    return _with_input_activations(scheme, inputs) if inputs else scheme


def write_config_group(scheme: LayerScheme, targets: list[str]) -> JsonObject:
    number, bits, packing = _WRITTEN[scheme.name]
    weights: JsonObject = {"num_bits": bits, "type": number, "symmetric": scheme.symmetric}
    weights |= {"strategy": scheme.strategy, "dynamic": False, "actorder": "group" if scheme.act_order else None}
    inputs: JsonObject = {"num_bits": 8, "type": number, "symmetric": scheme.symmetric_input}
    inputs |= {"strategy": "tensor" if scheme.static_input else "token", "dynamic": not scheme.static_input}
    if scheme.strategy in ("group", "tensor_group"):
        weights["group_size"] = scheme.group_size
    if scheme.name in _FP4_SCALES:
        weights["scale_dtype"] = _FP4_SCALES[scheme.name]
    if scheme.strategy == "block":
        weights["block_structure"] = [BLOCK, BLOCK]
        inputs |= {} if scheme.static_input else {"strategy": "group", "group_size": scheme.input_group_size}
    return {
        "targets": targets,
        "format": packing,
        "weights": weights,
        "input_activations": inputs if scheme.name in (*_WITH_ACTIVATIONS.values(), "fp8_block") else None,
        "output_activations": None,
    }


def parse_kv_cache_scheme(arguments: JsonObject | None) -> str | None:
    if not arguments:
        return None
    require_supported("kv_cache_scheme's type", kind := _number_type(arguments), ["float8", "int8"])
    return "fp8" if kind == "float8" else "int8"


def _parse_fp4(weights: JsonObject, packing: str) -> LayerScheme:
    """FP4 layers run on their weights alone, whatever `input_activations` says, which only adds precision."""
    scheme, what = fp4_scheme(_FP4_FORMATS[packing]), f"{packing} weights'"
    require_supported(f"{what} type", _number_type(weights), ["float4"])
    require_supported(f"{what} group_size", get_int(weights, "group_size"), [scheme.group_size])
    require_supported(f"{what} symmetric", get_bool(weights, "symmetric", True), [True])
    return scheme


def _with_input_activations(scheme: LayerScheme, inputs: JsonObject) -> LayerScheme:
    name, what = scheme.name, f"with {scheme.name} weights, input_activations'"
    dynamic, symmetric = get_value(inputs, "dynamic", default=False), get_bool(inputs, "symmetric", True)
    require_supported(f"{what} type", _number_type(inputs), ["float8" if name.startswith("fp8") else "int8"])
    require_supported(f"{what} dynamic", dynamic, [True] if name == "w4a8" else [True, False])
    require_supported(f"{what} symmetric", symmetric, [True, False] if name == "w8a8" else [True])
    if dynamic:  # An integer dtype would mean that the scales computed at run time are rounded, and ours are not.
        scale_dtype = get_str(inputs, "scale_dtype", default="float32").removeprefix("torch.")
        require_supported(f"{what} scale_dtype", scale_dtype, _FLOAT_SCALES)
    if dynamic and name == "fp8_block":
        require_supported(f"{what} strategy", _strategy(inputs), ["group"])
        return replace(scheme, input_group_size=get_int(inputs, "group_size") or 0)
    require_supported(f"{what} strategy", _strategy(inputs), ["token", "tensor"] if dynamic else ["tensor"])
    return replace(scheme, static_input=not dynamic, symmetric_input=symmetric)


def _number_type(arguments: JsonObject) -> str:
    return get_str(arguments, "type", default="int") + str(get_int(arguments, "num_bits", default=8))


def _strategy(arguments: JsonObject) -> str:
    implied = {None: "tensor", -1: "channel"}.get(get_int(arguments, "group_size"), "group")
    return get_str(arguments, "strategy", default=implied)
