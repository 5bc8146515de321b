"""Writes a quantized layer's tensors in the compressed-tensors format."""

import math

import torch
from torch import Tensor

from ..config import LayerScheme, QuantizationConfig
from ..formats.block_scales import BLOCK
from ..formats.nibbles import pack_nibbles, unpack_nibbles
from ..formats.w4.act_order import restore_columns
from ..nn import LinearFP8, LinearW4, LinearW8A8

Written = tuple[LayerScheme, dict[str, Tensor]]
"""A layer's scheme, and its tensors by the last part of their names. The bias is not among them."""


def write_layer(name: str, layer: LinearW4 | LinearW8A8 | LinearFP8) -> Written:
    return _write_4bit(name, layer) if isinstance(layer, LinearW4) else _write_8bit(name, layer)


def planned_scheme(name: str, config: QuantizationConfig, k: int) -> LayerScheme:
    """Return the name and the groups of the scheme that `write_layer` would give a layer quantized by `config`."""
    if not config.scheme.startswith("w4"):
        return LayerScheme(config.scheme)
    return LayerScheme(config.scheme, group_size=written_group_size(config.group_size, k), symmetric=config.symmetric)


def written_group_size(group_size: int, k: int) -> int:
    """The format has no short last group, so such a layer gets narrower groups that divide K and repeat its scales."""
    return -1 if group_size == -1 or k < group_size else math.gcd(k, group_size)


def _write_8bit(name: str, layer: LinearW8A8 | LinearFP8) -> Written:
    if isinstance(layer, LinearFP8) and layer.input_limit is not None:
        raise NotImplementedError(
            f"hf.save: compressed-tensors cannot hold the cap on {name}'s activations (activation_scale_ub); "
            "set each layer's input_limit to None to do without it"
        )
    static = layer.input_scale is not None
    tensors = {"weight": layer.weight_packed, "weight_scale": layer.weight_scale.view(len(layer.weight_scale), -1)}
    if layer.input_scale is not None:
        tensors["input_scale"] = layer.input_scale
    if layer.input_zero_point is not None:
        tensors["input_zero_point"] = layer.input_zero_point.to(torch.int8)
    if isinstance(layer, LinearW8A8):
        return LayerScheme("w8a8", "channel", static_input=static, symmetric_input=layer.symmetric_input), tensors
    if layer.scheme == "fp8":
        return LayerScheme("fp8", "channel", static_input=static), tensors
    return LayerScheme(
        "fp8_block", "block", static_input=static, input_group_size=math.gcd(layer.in_features, BLOCK)
    ), tensors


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
