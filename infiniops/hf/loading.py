"""Loading a checkpoint, quantized already or as it loads."""

import os
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from ..checkpoints import Settings, read_settings
from ..config import ConfigLike, QuantizationConfig
from ..device import DeviceLike, resolve_device
from ..nn import QuantizedLinear
from ..nn.convert import Progress, mark_quantized, plan_layers, quantize_linear
from ..ops.checks import ACTIVATIONS, Checks
from .assembly import Assembly, assemble
from .files import ModelFiles
from .skeleton import linear_shapes, reading, turn_into_linear

__all__ = ["is_quantized", "load", "reading"]


def load(
    name_or_path: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    device: DeviceLike | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    mesh: object = None,
    progress: Progress | None = None,
) -> Any:
    """An ordinary `transformers` causal language model whose linear layers are ours.

    The checkpoint is memory-mapped and goes to the device a layer at a time, so neither the device nor the host holds
    the float model of a quantized one. Weights come only from safetensors, and a model's own code is never run.

    Args:
        name_or_path: a model on the Hugging Face Hub, or a folder.
        config: a `QuantizationConfig`, a preset's name or a file, by which a float checkpoint is quantized. A
            quantized checkpoint keeps its layers, so its config may change only `kv_cache`.
        device: by default, the GPU where there is one.
        dtype: of the activations; by default, the checkpoint's ("auto") on a GPU and float32 on a CPU.
        mesh: not implemented yet.
        progress: called after each quantized layer.
    """
    check = Checks("hf.load")
    check.absent(mesh=mesh)
    device = resolve_device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    if dtype != "auto":
        check.dtype("dtype", dtype, ACTIVATIONS)
    config = None if config is None else QuantizationConfig.load(config)
    files = ModelFiles(name_or_path)
    settings = read_settings(files.source, files.find)
    if config and settings.config:
        _check_agrees(files.source, config, settings.config)
    assembly = assemble(files, settings, None if dtype == "auto" else dtype)
    model = assembly.model
    plan = {} if config is None or settings.format else _plan(model, config)
    shapes, done = linear_shapes(model), 0
    # The largest go first, while the device has the most room for their temporaries.
    for name in sorted(shapes, key=lambda name: -shapes[name][0] * shapes[name][1]):
        layer = _move_layer(assembly, settings, name, plan.get(name), device)
        model.set_submodule(name, layer.eval())
        if progress and isinstance(layer, QuantizedLinear):
            progress(done := done + 1, len(plan) + len(assembly.stored))
    if isinstance(model.get_output_embeddings(), QuantizedLinear):
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    model.infiniops_kv_cache = settings.kv_cache if config is None else config.kv_cache
    if plan or assembly.stored:
        mark_quantized(model, model.infiniops_kv_cache)
    return model.to(device).requires_grad_(False)


def is_quantized(name_or_path: str | os.PathLike[str]) -> bool:
    """Whether a checkpoint has quantization settings. Its weights are not read."""
    files = ModelFiles(name_or_path)
    return read_settings(files.source, files.find).format is not None


def _move_layer(
    assembly: Assembly, settings: Settings, name: str, config: QuantizationConfig | None, device: torch.device
) -> nn.Module:
    """Every linear layer comes here, memory-mapped on the CPU, and leaves in its last form."""
    linear: Any = assembly.model.get_submodule(name)
    if name in assembly.stored:
        layer = settings.read(assembly.stored[name], device)
        layer.bias = linear.bias
        return layer
    if config:
        return quantize_linear(linear, config, device)
    if name in assembly.dtypes:  # Otherwise it is tied to the embeddings, and moves with them.
        linear.to(device, assembly.dtypes[name])
    return linear  # type: ignore[no-any-return]


def _plan(model: Any, config: QuantizationConfig) -> dict[str, QuantizationConfig]:
    for name in linear_shapes(model):
        if config.for_layer(name):
            turn_into_linear(model, name)
    return {name: layer_config for names, layer_config in plan_layers(model, config) for name in names}


def _check_agrees(source: str, config: QuantizationConfig, own: QuantizationConfig) -> None:
    """Quantizing twice would add the two errors, and passing over a config would mislead."""
    weights = replace(config, kv_cache=None)
    only_cache = config.kv_cache and weights == QuantizationConfig()
    if not only_cache and weights not in (replace(own, kv_cache=None), QuantizationConfig(own.scheme)):
        raise ValueError(
            f"hf.load: {source} is already quantized, as {own.scheme}, and cannot be quantized again by {config}; "
            "give no config, or one that sets only kv_cache"
        )
