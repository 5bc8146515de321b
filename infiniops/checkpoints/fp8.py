"""Reads fp8 layers that are stored as E4M3 codes, a weight scale and perhaps an input scale."""

import torch

from ..config import LayerScheme
from ..formats.block_scales import count_blocks
from ..nn import LinearFP8
from ..utils.checks import FP8
from .stored_layer import ONE_ELEMENT, StoredLayer


def read_fp8(layer: StoredLayer, scheme: LayerScheme) -> LinearFP8:
    """Read `quant_method: "fp8"`, whose scales have several names. Only the settings tell whether a scale divides."""
    weight_scale = layer.first_present("weight_scale_inv", "weight_scale", "scale")
    if scheme.e8m0_scale and weight_scale in layer and layer.tensors[weight_scale].dtype == torch.uint8:
        layer.tensors[weight_scale] = layer.tensors[weight_scale].view(torch.float8_e8m0fnu)
    if not scheme.static_input:
        layer.drop_input_scale()
    return _read(layer, scheme, weight_scale, layer.first_present("input_scale", "activation_scale"))


def read_plain_fp8(layer: StoredLayer, scheme: LayerScheme) -> LinearFP8:
    """Read FBGEMM's and ModelOpt's layers, whose scales are always named `weight_scale` and `input_scale`."""
    result = _read(layer, scheme, "weight_scale", "input_scale")
    layer.drop_input_scale()
    return result


def _read(layer: StoredLayer, scheme: LayerScheme, weight_scale_name: str, input_scale_name: str) -> LinearFP8:
    n, k = layer.shape
    shapes = {"tensor": ONE_ELEMENT, "channel": ((n,), (n, 1)), "block": ((count_blocks(n), count_blocks(k)),)}
    codes = layer.take("weight", (FP8,), (n, k))
    scale = layer.take_weight_scale(weight_scale_name, 448, *shapes[scheme.strategy], inverse=scheme.inverse_scale)
    input_scale = layer.take_input_scale(input_scale_name) if scheme.static_input else None
    return LinearFP8.from_codes(codes, scale, input_scale=input_scale, input_limit=scheme.input_limit)
