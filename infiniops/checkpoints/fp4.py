"""Reads FP4 layers. All writers pack the codes as we do, and differ in their names and in the global scale."""

import torch
from torch import Tensor

from ..config import LayerScheme
from ..formats.fp4 import E2M1_MAGNITUDES, FP4Weight, MXFP4Weight, NVFP4Weight
from ..nn import QuantizedLinear
from ..utils.arithmetic import ceil_div
from ..utils.checks import FLOATS, FP8, SCALES
from .stored_layer import ONE_ELEMENT, StoredLayer

_BYTES = (torch.uint8,)


def read_compressed_fp4(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    """Read compressed-tensors' layers, whose global scale divides."""
    codes = _take_codes(layer, "weight_packed")
    if scheme.name == "mxfp4":
        return _mxfp4(layer, codes, "weight_scale")
    return _nvfp4(layer, codes, "weight_global_scale", inverse=True)


def read_modelopt_fp4(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    """Read ModelOpt's NVFP4 layers, whose global scale multiplies."""
    return _nvfp4(layer, _take_codes(layer, "weight"), "weight_scale_2", inverse=False)


def read_gpt_oss(layer: StoredLayer, scheme: LayerScheme) -> QuantizedLinear:
    """Read one expert's slice of gpt-oss's stacks: `blocks` [N, K / 32, 16] and `scales` [N, K / 32]."""
    n, k = layer.shape
    if k % 32:
        raise ValueError(f"{layer.name} has {k} inputs, which gpt-oss's blocks of 32 cannot hold")
    return _mxfp4(layer, layer.take("blocks", _BYTES, (n, k // 32, 16)).flatten(1), "scales")


def restore_mxfp4(tensors: dict[str, Tensor], name: str) -> None:
    """Replace a float weight that was dequantized from MXFP4 with the tensors that `read_gpt_oss` takes.

    The weight stays as it is if that would round it, as when another tool has fine-tuned it and kept our settings.
    """
    floats = tensors.get(f"{name}.weight")
    if floats is None or floats.dtype not in FLOATS or floats.ndim != 2 or floats.shape[1] % 32:
        return
    weight = MXFP4Weight.quantize_checked(floats, 32, True, floats.device)
    if torch.equal(weight.dequantize(floats.dtype), floats):
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.blocks": weight.codes.unflatten(1, (-1, 16)), f"{name}.scales": weight.scales}


def _take_codes(layer: StoredLayer, part: str) -> Tensor:
    n, k = layer.shape
    return layer.take(part, _BYTES, (n, ceil_div(k, 2)))


def _mxfp4(layer: StoredLayer, codes: Tensor, part: str) -> QuantizedLinear:
    n, k = layer.shape
    scales = layer.take(part, (*_BYTES, torch.float8_e8m0fnu), (n, ceil_div(k, 32))).view(torch.uint8)
    return _checked(layer, MXFP4Weight(codes, scales, layer.shape), part)


def _nvfp4(layer: StoredLayer, codes: Tensor, global_part: str, inverse: bool) -> QuantizedLinear:
    n, k = layer.shape
    scales = layer.take("weight_scale", (FP8,), (n, ceil_div(k, 16)))
    if (scales.view(torch.uint8) >= 0x7F).any():
        raise ValueError(f"{layer.name}.weight_scale holds NaN or a negative number")
    stored = layer.take(global_part, SCALES, *ONE_ELEMENT).float().flatten()
    if not (stored.isfinite() and stored > 0):
        raise ValueError(f"{layer.name}.{global_part} must be positive and finite, got {float(stored)}")
    weight = NVFP4Weight(codes, scales, (stored.reciprocal() if inverse else stored).repeat(n), layer.shape)
    return _checked(layer, weight, global_part, inverse)


def _checked(layer: StoredLayer, weight: FP4Weight, part: str, inverse: bool = False) -> QuantizedLinear:
    """The activations stay in floating point, so any scale that the checkpoint has for them is dropped."""
    if (multipliers := weight.multipliers()).any():  # A matrix of zeros has block scales of zero.
        layer.check_weight_scale(part, multipliers, max(E2M1_MAGNITUDES), inverse)
    layer.drop_input_scale()
    return QuantizedLinear.from_weight(weight)
