"""Turns a checkpoint's quantized tensors into layers, with the reader for their layout."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..config import CheckpointSettings, LayerNames, LayerScheme
from ..config.checkpoint_settings import prefix_errors
from ..formats.schemes import INTEGER_FORMATS
from ..nn import QuantizedLinear
from .awq import read_awq
from .compressed_tensors import read_compressed_tensors
from .fp4 import read_gpt_oss, read_modelopt_fp4
from .fp8 import read_fp8, read_plain_fp8
from .gptq import read_gptq
from .stored_layer import StoredLayer

READERS: dict[str, Callable[[StoredLayer, LayerScheme], QuantizedLinear]] = {
    "awq": read_awq,
    "gptq": read_gptq,
    "gptq_v2": read_gptq,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "plain_fp8": read_plain_fp8,
    "modelopt_fp4": read_modelopt_fp4,
    "gpt_oss": read_gpt_oss,
}
"""The reader of each `LayerScheme.layout`."""


def read_layer(settings: CheckpointSettings, stored: StoredLayer, device: torch.device) -> QuantizedLinear:
    """Return the layer without its bias. Unpacking is faster on the device, but needs values, which "meta" lacks."""
    assert settings.parser
    stored = replace(stored, tensors=dict(stored.tensors), device="cpu" if device.type == "meta" else device)
    with prefix_errors(f"{settings.source}, layer {stored.name}"):
        scheme = settings.parser.scheme_of(stored)
        layer = READERS[scheme.layout](stored, scheme)
        stored.check_all_taken()
    return layer


def infer_layer(settings: CheckpointSettings, name: str, parts: dict[str, Tensor]) -> StoredLayer:
    """A stored layer for which the model has no module, so that N and K must be inferred from the tensors."""
    assert settings.parser
    scheme = settings.parser.scheme_of(LayerNames(name, name, "Linear")).name
    bits = INTEGER_FORMATS[scheme].bits if scheme in INTEGER_FORMATS else 4 if scheme.endswith("fp4") else 8
    part = next(part for part in ("qweight", "weight_packed", "weight") if part in parts)
    codes, n = parts[part], parts["scales"].shape[1] if part == "qweight" else len(parts[part])
    k = codes.shape[1] if codes.dtype == torch.int8 else 8 * codes.nbytes // (bits * n)
    if "weight_shape" in parts:
        n, k = parts["weight_shape"].tolist()
    return StoredLayer(name, name, "Linear", (n, k), parts)


def check_layers(settings: CheckpointSettings, layers: list[StoredLayer]) -> None:
    """Check for faults that no single layer shows. An act-order layer that lost its g_idx looks like a plain one."""
    if (parser := settings.parser) is None:
        return
    with prefix_errors(settings.source):
        if settings.quantizes_weights and not layers:
            raise ValueError("its settings say that it is quantized, but every layer is stored in floating point")
        for part in ("g_idx", "weight_g_idx"):
            ordered = {parser.act_order_key(layer): layer.name for layer in layers if part in layer}
            for layer in layers:
                if ordered and part not in layer and (other := ordered.get(parser.act_order_key(layer))):
                    raise ValueError(f"{layer.name}.{part} is missing, although {other} has one")
