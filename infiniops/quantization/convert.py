"""Swapping a model's linear layers for quantized ones."""

import warnings
from collections.abc import Callable, Container
from typing import TypeVar

from torch import nn

from ..config import ConfigLike, QuantizationConfig, matches
from ..device import DeviceLike
from ..nn.join import join_with_siblings
from ..nn.parallel.row_parallel import is_sharded
from ..nn.quantized_linear import QuantizedLinear
from ..utils.weight_checks import check_float_weight
from .adapters import base_modules, check_wrappers, finish_wrappers
from .peft_hook import install_peft_hook
from .save_refusal import refuse_to_save

Model = TypeVar("Model", bound=nn.Module)
Progress = Callable[[int, int], None]
"""Called with the number of layers done and the number in all."""


def quantize_(
    model: Model, config: ConfigLike, *, device: DeviceLike | None = None, progress: Progress | None = None
) -> Model:
    """Swap the model's `nn.Linear` layers in place, one at a time. If the config does not fit, nothing changes.

    The config's `kv_cache`, if it has one, becomes `model.infiniops_kv_cache`. A PEFT LoRA adapter stays in floating
    point, and the config's patterns name the layers as they were before PEFT wrapped them.

    Args:
        model: any module that contains linear layers.
        config: a `QuantizationConfig`, a preset's name or a file.
        device: where the new layers go; by default, where the old ones were.
        progress: called after each layer.
    """
    config = QuantizationConfig.load(config)
    plan, swapped = plan_layers(model, config), set[str]()
    for done, (names, layer_config) in enumerate(plan, start=1):
        linear = model.get_submodule(names[0])
        assert isinstance(linear, nn.Linear)
        layer = quantize_linear(linear, layer_config, device)
        for name in names:
            model.set_submodule(name, layer)
        swapped.add(names[0])
        join_with_siblings(model, names[0], swapped)
        if progress:
            progress(done, len(plan))
    finish_wrappers(model)
    base = base_modules(model)[""].module
    mark_quantized(base, config)
    set_kv_cache(base, config.kv_cache or getattr(base, "infiniops_kv_cache", None))
    return model


def quantize_linear(linear: nn.Linear, config: QuantizationConfig, device: DeviceLike | None) -> QuantizedLinear:
    """Quantize one of the layers that `plan_layers` has checked."""
    return QuantizedLinear.from_checked(linear, config, device)


def set_kv_cache(model: nn.Module, kv_cache: str | None) -> None:
    vars(model)["infiniops_kv_cache"] = kv_cache
    if hasattr(model, "can_generate"):  # Only its own models show that `transformers` is installed.
        from .kv_cache import install_kv_cache_hook

        install_kv_cache_hook(model)


def mark_quantized(model: nn.Module, config: QuantizationConfig) -> None:
    vars(model)["infiniops_config"] = config
    install_peft_hook()
    if hasattr(model, "can_generate"):
        from .save_hook import install_save_hook

        install_save_hook(model)
    elif hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = refuse_to_save


def plan_layers(
    model: nn.Module, config: QuantizationConfig, spared: Container[str] = ()
) -> list[tuple[list[str], QuantizationConfig]]:
    """List each layer to swap by all of its paths. The plan holds no layer, so each is freed as it is replaced."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_: model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise TypeError(
            "quantize_: a lone nn.Linear cannot be swapped in place; use from_float of an infiniops.nn layer"
        )
    if is_sharded(model):
        raise NotImplementedError(
            "quantize_: the model is sharded, and its slices would round differently from the whole; give hf.load the "
            "config together with the mesh"
        )
    modules = base_modules(model)
    names_of: dict[nn.Linear, list[str]] = {}
    for name, (_, module, _) in modules.items():
        if (
            isinstance(module, nn.Linear)
            and name not in spared
            and is_swappable(module, modules[name.rpartition(".")[0]].module)
        ):
            names_of.setdefault(module, []).append(name)
    plan = []
    for linear, names in names_of.items():
        if layer_config := config.for_layer(names[0]):
            check_float_weight(f"quantize_: {names[0]}", linear.weight)
            if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
                raise ValueError(
                    f"quantize_: {names[0]} has hooks, which swapping would lose; remove them or ignore it"
                )
            for name in names:
                check_wrappers(f"quantize_: {name}", modules[name])
            plan.append((names, layer_config))
        if any(config.for_layer(name) != layer_config for name in names):
            raise ValueError(f"quantize_: {' and '.join(names)} are one layer, but the config treats them differently")
    _check_patterns(config, list(modules), [name for names, _ in plan for name in names])
    if not plan and not any(isinstance(each.module, QuantizedLinear) for each in modules.values()):
        warnings.warn("quantize_: the model has no nn.Linear that the config quantizes", stacklevel=3)
    return [([modules[name].path for name in names], layer_config) for names, layer_config in plan]


def is_swappable(linear: nn.Linear, parent: nn.Module) -> bool:
    """A layer cannot be swapped if it has its own forward, or a PyTorch parent that reads its weight directly."""
    read_by_parent = isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer)
    return type(linear).forward is nn.Linear.forward and not read_by_parent


def _check_patterns(config: QuantizationConfig, names: list[str], swapped: list[str]) -> None:
    for pattern in config.overrides or ():
        if not any(matches(pattern, name) for name in swapped):
            raise ValueError(f"quantize_: the override {pattern!r} matches no nn.Linear outside ignore={config.ignore}")
    for pattern in config.ignore:
        if pattern not in QuantizationConfig.ignore and not any(matches(pattern, name) for name in names):
            warnings.warn(f"quantize_: the ignored pattern {pattern!r} matches no module of the model", stacklevel=4)
