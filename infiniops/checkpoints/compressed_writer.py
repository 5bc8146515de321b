"""Writing our layers as compressed-tensors."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from ..config import QuantizationConfig
from ..formats.act_order import restore_columns
from ..formats.block_scales import BLOCK
from ..formats.nibbles import pack_nibbles, unpack_nibbles
from ..nn import LinearFP8, LinearW4, LinearW8A8
from .compressed_scheme import CONFIG_KEY, Scheme
from .format import Keys

Written = tuple[Scheme, dict[str, Tensor]]
"""The tensors are by the last part of their names, without the bias."""


def write_layer(name: str, layer: LinearW4 | LinearW8A8 | LinearFP8) -> Written:
    return _write_4bit(name, layer) if isinstance(layer, LinearW4) else _write_8bit(name, layer)


def write_settings(
    schemes: dict[str, Scheme], float_layers: list[str], head: str | None, config: QuantizationConfig | None
) -> Keys:
    targets: dict[Scheme, list[str]] = defaultdict(list)
    for name, scheme in schemes.items():
        targets[scheme].append(name)
    # vLLM may match a fused layer by its class before its parts' paths, and its head is not a Linear.
    by_class = len(targets) == 1 and head not in schemes
    groups = [scheme.to_keys(["Linear"] if by_class else names) for scheme, names in targets.items()]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": float_layers,
        "kv_cache_scheme": None,
        CONFIG_KEY: config and config.to_dict() | {"kv_cache": None},
    }


def written_group_size(group_size: int, k: int) -> int:
    """The format has no short last group: narrower ones that divide K repeat its scales."""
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
        return Scheme("w8a8", "channel", static_input=static, symmetric_input=layer.symmetric_input), tensors
    if layer.scheme == "fp8":
        return Scheme("fp8", "channel", static_input=static), tensors
    return Scheme("fp8_block", "block", static_input=static, input_group=math.gcd(layer.in_features, BLOCK)), tensors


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
    return Scheme(layer.scheme, strategy, group_size, bool(symmetric), "weight_g_idx" in tensors), tensors
