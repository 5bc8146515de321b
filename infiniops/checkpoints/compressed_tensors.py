"""Reads the tensors of compressed-tensors, the format of llm-compressor and of `hf.save`."""

import math

import torch
from torch import Tensor

from ..config import LayerScheme
from ..config.schemes import require_group_size
from ..formats.block_scales import BLOCK, count_blocks
from ..formats.nibbles import unpack_words
from ..formats.schemes import INTEGER_FORMATS
from ..formats.w8 import FP8A16Weight
from ..nn import LinearFP8, LinearW8A8, QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import FLOATS, FP8, INDICES, INTEGERS, Shape
from ..utils.messages import require_supported
from .fp4 import read_compressed_fp4
from .stored_layer import INT32, ONE_ELEMENT, StoredLayer, count_groups


def read_compressed_tensors(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    if scheme.name in ("mxfp4", "nvfp4"):
        return read_compressed_fp4(layer, scheme)
    return _read_integer(layer, scheme) if scheme.name in INTEGER_FORMATS else _read_8bit(layer, scheme)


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
    if scheme.name == "fp8a16":
        return QuantizedLinear.from_weight(FP8A16Weight(codes, scale.flatten().expand(len(codes)), layer.shape))
    if scheme.name != "w8a8":
        return LinearFP8.from_codes(codes, scale, input_scale=input_scale)
    return LinearW8A8.from_codes(
        codes, scale, input_scale=input_scale, input_zero_point=zero_point, symmetric_input=scheme.symmetric_input
    )


def _drop_zero_point(layer: StoredLayer, part: str, *shapes: Shape) -> None:
    """Early checkpoints store zero points for symmetric tensors too, and they must be zero."""
    if part in layer and layer.take(part, (*INTEGERS, *FLOATS, FP8), *shapes).float().any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")


def _read_integer(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    """The format's codes and zero points are signed. Where they are packed they have half the range added, as ours."""
    (n, k), kind = layer.shape, INTEGER_FORMATS[scheme.name]
    bits = kind.bits
    if layer.first_present("weight_packed", "weight") == "weight_packed":
        codes = unpack_words(layer.take("weight_packed", INT32, (n, ceil_div(k * bits, 32))), bits)[:, :k]
    else:
        codes = _unsigned(layer.take("weight", (torch.int8,), (n, k)), bits)
    if "weight_shape" in layer and (shape := layer.take("weight_shape", INDICES, (2,)).tolist()) != [n, k]:
        raise ValueError(f"{layer.name}.weight_shape holds {shape}, but the config says {[n, k]}")
    scales = torch.atleast_2d(layer.take_weight_scale("weight_scale", 2**bits - 1, *_scale_shapes(layer, scheme)))
    scales, zeros = (each.expand(n, -1) for each in (scales, _read_zeros(layer, scheme, scales, bits)))
    group_size, g_idx = scheme.group_size or -1, None
    if "weight_g_idx" in layer or scheme.act_order:
        g_idx = layer.take("weight_g_idx", INDICES, (k,))
    if g_idx is None or (g_idx == -1).any():  # A g_idx of -1 is the library's initial value, and means no order.
        (scales, zeros, group_size), g_idx = _merge_repeated_groups(layer, scales, zeros, group_size), None
    require_group_size(group_size)
    return QuantizedLinear.from_weight(kind.from_codes(codes, scales, zeros, group_size=group_size, g_idx=g_idx))


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << bits - 1)


def _read_zeros(layer: StoredLayer, scheme: LayerScheme, scales: Tensor, bits: int) -> Tensor:
    (rows, groups), part, middle = scales.shape, "weight_zero_point", 2 ** (bits - 1)
    if scheme.symmetric and part not in layer:
        return torch.full_like(scales, middle, dtype=torch.uint8)
    if part in layer and layer.tensors[part].dtype == torch.int32:  # Zero points are packed along the outputs.
        zeros = unpack_words(layer.take(part, INT32, (ceil_div(rows * bits, 32), groups)).T, bits)[:, :rows].T
    else:
        zeros = _unsigned(layer.take(part, (torch.int8,), *_scale_shapes(layer, scheme)).view(rows, groups), bits)
    if scheme.symmetric and (zeros != middle).any():
        raise ValueError(f"{layer.name}.{part} is not zero, but the config says symmetric")
    return zeros


def _merge_repeated_groups(
    layer: StoredLayer, scales: Tensor, zeros: Tensor, group_size: int
) -> tuple[Tensor, Tensor, int]:
    """Undo `written_group_size`, which stores a layer with a short last group in narrower groups that repeat.

    An expert's groups are also narrowed to suit its other projections.
    """
    changed = ((scales[:, 1:] != scales[:, :-1]) | (zeros[:, 1:] != zeros[:, :-1])).any(dim=0)
    repeats = math.gcd(*(changed.nonzero()[:, 0] + 1).tolist())
    if not repeats and (group_size % 16 or (layer.is_expert and len(changed))):
        return scales[:, :1], zeros[:, :1], -1
    if repeats and (layer.shape[1] % (repeats * group_size) or layer.is_expert):
        return scales[:, ::repeats], zeros[:, ::repeats], repeats * group_size
    return scales, zeros, group_size
