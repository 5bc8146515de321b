"""Writes a quantized layer's tensors in the compressed-tensors format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..config import LayerScheme, QuantizationConfig
from ..config.schemes import fp4_scheme
from ..formats.block_scales import BLOCK
from ..formats.fp4 import FP4Weight, NVFP4Weight
from ..formats.integer import IntegerWeight
from ..formats.integer.act_order import restore_columns
from ..formats.nibbles import pack_words
from ..formats.schemes import INTEGER_FORMATS
from ..nn import LinearFP8, LinearW8A8, QuantizedLinear
from ..utils.checks import FP8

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
    if WRITERS[config.scheme] is _write_fp4:
        return fp4_scheme(config.scheme)
    if config.scheme not in INTEGER_FORMATS:
        return LayerScheme(config.scheme)
    return LayerScheme(config.scheme, group_size=written_group_size(config.group_size, k), symmetric=config.symmetric)


def written_group_size(group_size: int, k: int) -> int:
    """The format has no short last group, so such a layer gets narrower groups that divide K and repeat its scales."""
    return -1 if group_size == -1 or k < group_size else math.gcd(k, group_size)


def share_global_scale(layers: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Give written NVFP4 layers one global scale in place, and return whether that was possible.

    Each layer is its `weight_scale` and its `weight_global_scale`. vLLM applies one global scale to all the projections
    that it fuses. If theirs differ by powers of two, as our quantizer's do, the block scales take up the difference.
    That is exact, unless a block's scale is so small beside the largest one that it becomes subnormal.
    """
    common = min(float(divisor) for _, divisor in layers)
    if any(math.frexp(float(divisor))[0] != math.frexp(common)[0] for _, divisor in layers):
        return False
    for scales, divisor in layers:
        scales.copy_((scales.float() * (common / float(divisor))).to(FP8))
        divisor.fill_(common)
    return True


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


def _write_fp8a16(name: str, layer: QuantizedLinear) -> Written:
    codes, scales = layer.quantized_weight.unpack().tensors.values()
    return LayerScheme("fp8a16"), {"weight": codes, "weight_scale": scales[:, None]}


def _write_fp4(name: str, layer: QuantizedLinear) -> Written:
    weight = layer.quantized_weight.unpack()
    assert isinstance(weight, FP4Weight)
    tensors = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if isinstance(weight, NVFP4Weight):
        if (weight.global_scales != weight.global_scales[:1]).any():
            raise NotImplementedError(f"hf.save: compressed-tensors cannot hold {name}'s several global scales")
        tensors["weight_global_scale"] = weight.global_scales[:1].reciprocal()
    return fp4_scheme(layer.scheme), tensors


def _write_integer(name: str, layer: QuantizedLinear) -> Written:
    weight = layer.quantized_weight.unpack()
    assert isinstance(weight, IntegerWeight)
    (n, k), width = weight.shape, weight.group_width
    group_size = written_group_size(weight.group_size, k)
    size = k if group_size == -1 else group_size
    stored_group = torch.arange(0, k, size, device=weight.device) // width
    scales, zeros, symmetric = weight.scales[:, stored_group], weight.zeros[:, stored_group], weight.is_symmetric()
    codes, tensors = weight.stored_codes(), {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    if not symmetric:
        tensors["weight_zero_point"] = pack_words(zeros.T, weight.bits).T
    if weight.order is not None:
        if len(weight.order) != k:
            raise NotImplementedError(
                f"hf.save: compressed-tensors cannot hold {name}'s act-order groups of uneven sizes"
            )
        codes = restore_columns(codes, weight.order, k)
        if size < k:
            tensors["weight_g_idx"] = (weight.order.argsort() // size).int()
    tensors["weight_packed"] = pack_words(codes, weight.bits)
    strategy = "channel" if group_size == -1 else "group"
    return LayerScheme(layer.scheme, strategy, group_size, symmetric, "weight_g_idx" in tensors), tensors


WRITERS: dict[str, Callable[[str, Any], Written]] = {
    "w8a8": _write_int8,
    "fp8": _write_fp8,
    "fp8_block": _write_fp8,
    "w4a16": _write_integer,
    "w4a8": _write_integer,
    "w8a16": _write_integer,
    "fp8a16": _write_fp8a16,
    "mxfp4": _write_fp4,
    "nvfp4": _write_fp4,
}
"""The writer of each scheme that `hf.save` supports. A new one also needs a row in `config_groups._WRITTEN`."""
