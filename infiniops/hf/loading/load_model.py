"""`hf.load`, which loads a quantized checkpoint, or quantizes a float one layer by layer."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ...checkpoints import read_layer
from ...config import CheckpointSettings, ConfigLike, QuantizationConfig
from ...device import DeviceLike, resolve_device
from ...models.sharding import Sharding, device_in
from ...nn import QuantizedLinear
from ...nn.join import join_with_siblings
from ...quantization.convert import Progress, mark_quantized, plan_layers, quantize_linear, set_kv_cache
from ...utils.checks import ACTIVATIONS, Checks
from ..architecture.config_match import config_describes
from ..architecture.linear_layers import configurable_layers, left_in_floating_point, linear_shapes, turn_into_linear
from ..architecture.model_classes import untie_embeddings
from ..architecture.weight_access import layers_read_directly
from ..files import ModelFiles
from ..files.adapter_files import Adapters, find_adapters
from ..files.passthrough import keep_passthrough
from .cpu_model import CpuModel, build_cpu_model
from .lora import apply_adapters


def load(
    name_or_path: str | os.PathLike[str],
    config: ConfigLike | None = None,
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    adapter: Adapters | None = None,
    device: DeviceLike | None = None,
    dtype: torch.dtype | Literal["auto"] | None = None,
    mesh: DeviceMesh | None = None,
    progress: Progress | None = None,
) -> Any:
    """Load the `transformers` model that a checkpoint names, with our linear layers in its language model.

    The checkpoint is memory-mapped and goes to the device a layer at a time, so neither the device nor the host holds
    the float model of a quantized one. Weights come only from safetensors, and a model's own code is never run.

    Args:
        name_or_path: a model on the Hugging Face Hub, or a folder.
        config: a `QuantizationConfig`, a preset's name or a file, by which a float checkpoint is quantized. Vision
            and audio towers stay in floating point. A quantized checkpoint keeps its layers, so its config may change
            only `kv_cache`.
        revision: a branch, tag or commit on the Hub. Every file comes from the commit that it names at the start.
        subfolder: where the model is, inside the repository or folder.
        token: for a private or gated model; by default, the one from `hf auth login`. It is not kept.
        adapter: a PEFT LoRA adapter's folder or name on the Hub, or a dict of several by name. The result is then a
            `PeftModel`, whose first adapter is active.
        device: by default, the mesh's kind of device, or else the GPU where there is one.
        dtype: of the activations; by default, the checkpoint's ("auto") on a GPU and float32 on a CPU.
        mesh: the ranks to split the layers among, in one dimension. Each of them makes this call.
        progress: called after each quantized layer.
    """
    check = Checks("hf.load")
    if adapter is not None and mesh is not None:
        raise NotImplementedError("hf.load: an adapter cannot be sharded over a mesh; merge it into the float model")
    device = resolve_device(device) if mesh is None else device_in(mesh, device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else "auto")
    if dtype not in (*ACTIVATIONS, "auto"):
        raise TypeError(check.wrong("dtype", f"{', '.join(map(str, ACTIVATIONS))} or 'auto'", repr(dtype)))
    config = None if config is None else QuantizationConfig.load(config)
    files = ModelFiles(name_or_path, revision=revision, subfolder=subfolder, token=token)
    adapters = find_adapters(files, adapter, token)
    settings, stored_config = files.settings, files.quantization_config
    cpu_model = build_cpu_model(files, None if dtype == "auto" else dtype)
    model = cpu_model.model
    if config and cpu_model.stored:
        _check_config_matches(config, files, cpu_model, device)
    plan = {} if config is None or cpu_model.stored else _plan(model, config)
    for name in cpu_model.stored.keys() & layers_read_directly(model) if cpu_model.stored else ():
        _dequantize(cpu_model, settings, name)
    quantized = plan | {name: stored_config and stored_config.for_layer(name) for name in cpu_model.stored}
    sharding = None if mesh is None else Sharding(model, mesh, linear_shapes(model), quantized)
    loaded, done = set[str](), 0
    for name in _largest_first(linear_shapes(model)):
        model.set_submodule(name, _move_layer(cpu_model, settings, name, plan.get(name), device, sharding).eval())
        loaded.add(name)
        join_with_siblings(model, name, loaded)
        if progress and name in quantized:
            progress(done := done + 1, len(quantized))
    if isinstance(model.get_output_embeddings(), QuantizedLinear):
        untie_embeddings(model.config)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    set_kv_cache(model, (config.kv_cache if config else None) or settings.kv_cache)
    if quantized and (quantized_by := config if plan else stored_config):
        mark_quantized(model, quantized_by)
    if sharding:
        sharding.finish(model)
    else:
        keep_passthrough(model, files, cpu_model.unused)
    return apply_adapters(model.to(device).requires_grad_(False), adapters)


def _check_config_matches(
    config: QuantizationConfig, files: ModelFiles, cpu_model: CpuModel, device: torch.device
) -> None:
    """Refuse a config that differs from a quantized checkpoint's layers in more than `kv_cache`.

    Quantizing twice would add the two errors, and ignoring the config would mislead.
    """
    own, weights = files.quantization_config, replace(config, kv_cache=None)
    assert own
    only_cache = config.kv_cache and not config.names_scheme and weights == QuantizationConfig()
    if only_cache or weights in (replace(own, kv_cache=None), QuantizationConfig(own.scheme)):
        return
    for name in configurable_layers(cpu_model.model, cpu_model.stored):
        layer = read_layer(files.settings, cpu_model.stored[name], device) if name in cpu_model.stored else None
        if not config_describes(config, name, layer):
            raise ValueError(
                f"hf.load: {files.source} is already quantized, as {own.scheme}, and cannot be quantized again by "
                f"{config}, which differs on {name}; give no config, or one that sets only kv_cache"
            )


def _largest_first(shapes: dict[str, tuple[int, int]]) -> list[str]:
    """Order the layers so that the largest load while the device has the most room for temporaries.

    Siblings stay together, so that the memory freed by joining them is reused.
    """
    largest: dict[str, int] = defaultdict(int)
    for name, (n, k) in shapes.items():
        parent = name.rpartition(".")[0]
        largest[parent] = max(largest[parent], n * k)
    return sorted(shapes, key=lambda name: -largest[name.rpartition(".")[0]])


def _move_layer(
    cpu_model: CpuModel,
    settings: CheckpointSettings,
    name: str,
    config: QuantizationConfig | None,
    device: torch.device,
    sharding: Sharding | None,
) -> nn.Module:
    """Turn a memory-mapped linear layer into its final form on the device.

    A layer is sharded after it is quantized, so that its codes and scales are those of the unsharded model.
    """
    linear = cpu_model.model.get_submodule(name)
    layer: nn.Module = linear
    if name in cpu_model.stored:
        layer = read_layer(settings, cpu_model.stored[name], device)
        layer.bias = linear.bias
    elif config:
        layer = quantize_linear(linear, config, device)
    elif name not in cpu_model.dtypes:  # It is tied to the embeddings, and moves with them.
        return layer
    layer = sharding.cut(name, layer) if sharding else layer
    return layer.to(device, None if isinstance(layer, QuantizedLinear) else cpu_model.dtypes[name])


def _dequantize(cpu_model: CpuModel, settings: CheckpointSettings, name: str) -> None:
    linear = cpu_model.model.get_submodule(name)
    cpu_model.dtypes[name] = linear.weight.dtype
    linear.weight = nn.Parameter(read_layer(settings, cpu_model.stored.pop(name), torch.device("cpu")).dequantize())


def _plan(model: Any, config: QuantizationConfig) -> dict[str, QuantizationConfig]:
    skipped = left_in_floating_point(model)
    for name in linear_shapes(model):
        if name not in skipped and config.for_layer(name):
            turn_into_linear(model, name)
    return {name: layer_config for names, layer_config in plan_layers(model, config, skipped) for name in names}
