"""Turns a checkpoint's quantized tensors into layers, with the reader for their layout."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..config import CheckpointSettings, LayerScheme
from ..config.checkpoint_settings import prefix_errors
from ..nn import QuantizedLinear
from .awq import read_awq
from .compressed_tensors import read_compressed_tensors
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
