"""Converts the weights that a model's class does not load, such as multi-token prediction layers, for saving."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ...checkpoints import StoredLayer, infer_layer, read_layer, write_layer
from ...checkpoints.stored_layer import is_quantized_part, parts_by_module
from ...config import CheckpointSettings, LayerScheme, QuantizationConfig
from ...quantization.convert import quantize_layer
from ..files import ModelFiles
from ..files.passthrough import CONFIG_FILES, UNUSED_WEIGHTS, Passthrough
from .portability import fused_with


def convert_unused_weights(
    passthrough: Passthrough, schemes: dict[str, LayerScheme]
) -> tuple[dict[str, Tensor], dict[str, LayerScheme]]:
    """Return the unused weights in the compressed-tensors format, and the schemes of their quantized layers."""
    if UNUSED_WEIGHTS not in passthrough:
        return {}, {}
    tensors, layers = safetensors.torch.load(passthrough[UNUSED_WEIGHTS]), dict[str, Any]()
    with _config_files(passthrough) as files:
        for stored in _take_quantized(files.settings, tensors) if files.settings.quantizes_weights else ():
            layers[stored.name] = read_layer(files.settings, stored, torch.device("cpu"))
    # Gemma 4 stores unused K and V projections in layers that share another's cache. vLLM fuses them with Q, so they
    # need its scheme.
    for name in matrix_names(tensors):
        if scheme := next(filter(None, map(schemes.get, fused_with(name))), None):
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = nn.Parameter(tensors.pop(f"{name}.weight"))
            layers[name] = quantize_layer(linear, QuantizationConfig(**scheme.config_arguments), None)
    written = {name: write_layer(name, layer) for name, layer in layers.items()}
    tensors |= {f"{name}.{part}": each.contiguous() for name in written for part, each in written[name][1].items()}
    return tensors, {name: scheme for name, (scheme, _) in written.items()}


def matrix_names(tensors: dict[str, Tensor]) -> list[str]:
    """Return the modules that have a two-dimensional `weight`. No module says which of them are linear layers."""
    return [key.removesuffix(".weight") for key, each in tensors.items() if key.endswith(".weight") and each.ndim == 2]


@contextmanager
def _config_files(passthrough: Passthrough) -> Iterator[ModelFiles]:
    with TemporaryDirectory() as folder:
        for name in passthrough.keys() & CONFIG_FILES:
            Path(folder, name).write_bytes(passthrough[name])
        yield ModelFiles(folder)


def _take_quantized(settings: CheckpointSettings, tensors: dict[str, Tensor]) -> Iterator[StoredLayer]:
    for module, parts in parts_by_module(tensors).items():
        has_weight = {"weight", "qweight", "weight_packed"} & set(parts)
        if has_weight and any(is_quantized_part(part, tensors[f"{module}.{part}"]) for part in parts):
            taken = {part: tensors.pop(f"{module}.{part}") for part in parts if part != "bias"}
            yield infer_layer(settings, module, taken)
