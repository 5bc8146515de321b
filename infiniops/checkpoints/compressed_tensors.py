"""Reads the tensors of compressed-tensors, the format of llm-compressor and of `hf.save`."""

import math

import torch
from torch import Tensor

from ..config import LayerScheme
from ..config.schemes import require_group_size
from ..formats.block_scales import BLOCK, count_blocks
from ..formats.nibbles import unpack_nibbles
from ..formats.w4 import W4A8Weight, W4Weight
from ..nn import LinearFP8, LinearW8A8, QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import FLOATS, FP8, INDICES, INTEGERS, Shape
from ..utils.messages import require_supported
from .stored_layer import INT32, ONE_ELEMENT, StoredLayer, count_groups


def read_compressed_tensors(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    return _read_4bit(layer, scheme) if scheme.name.startswith("w4") else _read_8bit(layer, scheme)


def _scale_shapes(layer: StoredLayer, scheme: LayerScheme) -> tuple[Shape, ...]:
    n, k = layer.shape
    if scheme.strategy == "block":
        return ((count_blocks(n), count_blocks(k)),)
    return ONE_ELEMENT if scheme.strategy == "tensor" else ((n, count_groups(k, scheme.group_size)),)


def _read_8bit(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    input_group_sizes = sorted({BLOCK, math.gcd(layer.shape[1], BLOCK)})
    require_supported("input_activations' group_size", scheme.input_group_size, input_group_sizes)
    dtype, largest_code = (torch.int8, 128) if scheme.name == "w8a8" else (FP8, 448)
    codes = layer.take("weight", (dtype,), layer.shape)
    scale = layer.take_weight_scale("weight_scale", largest_code, *_scale_shapes(layer, scheme))
    _drop_zero_point(layer, "weight_zero_point", tuple(scale.shape))
    input_scale, zero_point = layer.take_input_scale("input_scale") if scheme.static_input else None, None
    if scheme.static_input and not scheme.symmetric_input:
        zero_point = layer.take("input_zero_point", INTEGERS, *ONE_ELEMENT)
    layer.drop_input_scale()
    _drop_zero_point(layer, "input_zero_point", *ONE_ELEMENT)
    if scheme.name != "w8a8":
        return LinearFP8.from_codes(codes, scale, input_scale=input_scale)
    return LinearW8A8.from_codes(
        codes, scale, input_scale=input_scale, input_zero_point=zero_point, symmetric_input=scheme.symmetric_input
    )


def _drop_zero_point(layer: StoredLayer, part: str, *shapes: Shape) -> None:
    """Early checkpoints store zero points for symmetric tensors too, and they must be zero."""
    if part in layer and layer.take(part, (*INTEGERS, *FLOATS, FP8), *shapes).float().any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")


def _read_4bit(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    """The format's codes and zero points are signed, but are stored with 8 added where they are packed."""
    n, k = layer.shape
    if layer.first_present("weight_packed", "weight") == "weight_packed":
        codes = unpack_nibbles(layer.take("weight_packed", INT32, (n, ceil_div(k, 8))))[:, :k]
    else:
        codes = layer.take("weight", (torch.int8,), (n, k)) + 8
    if "weight_shape" in layer and (shape := layer.take("weight_shape", INDICES, (2,)).tolist()) != [n, k]:
        raise ValueError(f"{layer.name}.weight_shape holds {shape}, but the config says {[n, k]}")
    scales = torch.atleast_2d(layer.take_weight_scale("weight_scale", 15, *_scale_shapes(layer, scheme)))
    scales, zeros = (each.expand(n, -1) for each in (scales, _read_zeros(layer, scheme, scales)))
    group_size, g_idx = scheme.group_size or -1, None
    if "weight_g_idx" in layer or scheme.act_order:
        g_idx = layer.take("weight_g_idx", INDICES, (k,))
    if g_idx is None or (g_idx == -1).any():  # A g_idx of -1 is the library's initial value, and means no order.
        (scales, zeros, group_size), g_idx = _merge_repeated_groups(scales, zeros, group_size, k), None
    require_group_size(group_size)
    kind = W4A8Weight if scheme.name == "w4a8" else W4Weight
    return QuantizedLinear.from_weight(kind.from_codes(codes, scales, zeros, group_size=group_size, g_idx=g_idx))


def _read_zeros(layer: StoredLayer, scheme: LayerScheme, scales: Tensor) -> Tensor:
    (rows, groups), part = scales.shape, "weight_zero_point"
    if scheme.symmetric and part not in layer:
        return torch.full_like(scales, 8, dtype=torch.uint8)
    if part in layer and layer.tensors[part].dtype == torch.int32:  # Zero points are packed along the outputs.
        zeros = unpack_nibbles(layer.take(part, INT32, (ceil_div(rows, 8), groups)).T)[:, :rows].T
    else:
        zeros = layer.take(part, (torch.int8,), *_scale_shapes(layer, scheme)).view(rows, groups) + 8
    if scheme.symmetric and (zeros != 8).any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")
    return zeros


def _merge_repeated_groups(scales: Tensor, zeros: Tensor, group_size: int, k: int) -> tuple[Tensor, Tensor, int]:
    """Undo `written_group_size`, which stores a layer with a short last group in narrower groups that repeat."""
    changed = ((scales[:, 1:] != scales[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(dim=0)
    repeats = math.gcd(*(changed.nonzero()[:, 0] + 1).tolist())
    if not repeats and group_size % 16:
        return scales[:, :1], zeros[:, :1], -1
    if repeats and k % (repeats * group_size):
        return scales[:, ::repeats], zeros[:, ::repeats], repeats * group_size
    return scales, zeros, group_size
