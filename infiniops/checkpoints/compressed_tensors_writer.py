"""Writes a quantized layer's tensors in the compressed-tensors format."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..config import LayerScheme, QuantizationConfig
from ..formats.block_scales import BLOCK
from ..formats.integer.act_order import restore_columns
from ..formats.nibbles import pack_nibbles, unpack_nibbles
from ..nn import LinearFP8, LinearW4, LinearW8A8, QuantizedLinear

Written = tuple[LayerScheme, dict[str, Tensor]]
"""A layer's scheme, and its tensors by the last part of their names. The bias is not among them."""


def write_layer(name: str, layer: QuantizedLinear) -> Written:
    check_writable(name, layer.scheme)
    return WRITERS[layer.scheme](name, layer)


def check_writable(name: str, scheme: str) -> None:
    if scheme not in WRITERS:
        raise NotImplementedError(
            f"hf.save: {name} has the scheme {scheme}, which cannot be written as compressed-tensors; the schemes that "
            f"can are {', '.join(WRITERS)}"
        )


def planned_scheme(name: str, config: QuantizationConfig, k: int) -> LayerScheme:
    """Return the name and the groups of the scheme that `write_layer` would give a layer quantized by `config`."""
    check_writable(name, config.scheme)
    if WRITERS[config.scheme] is not _write_4bit:
        return LayerScheme(config.scheme)
    return LayerScheme(config.scheme, group_size=written_group_size(config.group_size, k), symmetric=config.symmetric)


def written_group_size(group_size: int, k: int) -> int:
    """The format has no short last group, so such a layer gets narrower groups that divide K and repeat its scales."""
    return -1 if group_size == -1 or k < group_size else math.gcd(k, group_size)


def _write_int8(name: str, layer: LinearW8A8) -> Written:
    tensors = _tensors_of_8bit(layer)
    if layer.input_zero_point is not None:
        tensors["input_zero_point"] = layer.input_zero_point.to(torch.int8)
    return LayerScheme("w8a8", static_input="input_scale" in tensors, symmetric_input=layer.symmetric_input), tensors


def _write_fp8(name: str, layer: LinearFP8) -> Written:
    if layer.input_limit is not None:
        raise NotImplementedError(
            f"hf.save: compressed-tensors cannot hold the cap on {name}'s activations (activation_scale_ub); "
            "set each layer's input_limit to None to do without it"
        )
    tensors = _tensors_of_8bit(layer)
    scheme = LayerScheme(layer.scheme, static_input="input_scale" in tensors)
    if layer.scheme == "fp8_block":
        scheme = replace(scheme, strategy="block", input_group_size=math.gcd(layer.in_features, BLOCK))
    return scheme, tensors


def _tensors_of_8bit(layer: LinearW8A8 | LinearFP8) -> dict[str, Tensor]:
    tensors = {"weight": layer.weight_packed, "weight_scale": layer.weight_scale.view(len(layer.weight_scale), -1)}
    return tensors if layer.input_scale is None else tensors | {"input_scale": layer.input_scale}


def _write_4bit(name: str, layer: LinearW4) -> Written:
    weight = layer.quantized_weight.unpack()
    (n, k), width = weight.shape, weight.group_width
    group_size = written_group_size(weight.group_size, k)
    size = k if group_size == -1 else group_size
    stored_group = torch.arange(0, k, size, device=weight.device) // width
    scales, zeros, symmetric = weight.scales[:, stored_group], weight.zeros[:, stored_group], (weight.zeros == 8).all()
    tensors = {"weight_packed": weight.codes, "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    if not symmetric:
        tensors["weight_zero_point"] = pack_nibbles(zeros.T).T
    if weight.order is not None:
        if len(weight.order) != k:
            raise NotImplementedError(
                f"hf.save: compressed-tensors cannot hold {name}'s act-order groups of uneven sizes"
            )
        tensors["weight_packed"] = pack_nibbles(restore_columns(unpack_nibbles(weight.codes)[:, :k], weight.order, k))
        if size < k:
            tensors["weight_g_idx"] = (weight.order.argsort() // size).int()
    strategy = "channel" if group_size == -1 else "group"
    return LayerScheme(layer.scheme, strategy, group_size, bool(symmetric), "weight_g_idx" in tensors), tensors


WRITERS: dict[str, Callable[[str, Any], Written]] = {
    "w8a8": _write_int8,
    "fp8": _write_fp8,
    "fp8_block": _write_fp8,
    "w4a16": _write_4bit,
    "w4a8": _write_4bit,
}
"""The writer of each scheme that `hf.save` supports. A new one also needs its settings in `write_config_group`."""
