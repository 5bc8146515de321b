"""Swapping a model's linear layers and experts for quantized ones."""

import warnings
from collections.abc import Callable, Container
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ..config import ConfigLike, QuantizationConfig, matches
from ..device import DeviceLike
from ..nn.experts import Experts
from ..nn.join import join_with_siblings
from ..nn.parallel.row_parallel import is_sharded
from ..nn.quantized_linear import QuantizedLinear
from ..utils.weight_checks import EXPERTS, check_float_weight
from .adapters import BaseModule, base_modules, check_wrappers, finish_wrappers
from .calibration.in_place import calibrate_swapped, tokenizer_of
from .calibration.tokens import CalibrationLike, check_calibration
from .experts import WEIGHTS, holds_float_experts, pattern_name, quantizable_form, quantize_experts, spared_routers
from .peft_hook import install_peft_hook
from .save_refusal import refuse_to_save
from .state_migration import StateMigration, without_weights
from .weight_access import layers_read_directly

Model = TypeVar("Model", bound=nn.Module)
Progress = Callable[[int, int], None]
"""Called with the number of layers done and the number in all."""


def quantize_(
    model: Model,
    config: ConfigLike,
    *,
    device: DeviceLike | None = None,
    calibration: CalibrationLike | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    progress: Progress | None = None,
) -> Model:
    """Swap the model's `nn.Linear` layers and experts in place, one by one. If the config does not fit, none changes.

    The config's `kv_cache`, if it has one, becomes `model.infiniops_kv_cache`. A PEFT LoRA adapter stays in floating
    point, and the config's patterns name the layers as they were before PEFT wrapped them. Routers stay in
    floating point too, as do layers whose `.weight` a `transformers` architecture reads.

    Args:
        model: any module that contains linear layers.
        config: a `QuantizationConfig`, a preset's name or a file.
        device: where the new layers go; by default, where the old ones were.
        calibration: for 4-bit schemes, the text on which GPTQ chooses the weights: "self" for text that the model
            samples, a list of texts or conversations, or token ids [B, T]. If it fails, the float layers are put back.
        calibration_tokens: how many tokens to sample, or the most to take from those given.
        seed: of the sampling, and of the choice among too many tokens.
        tokenizer: for a list of texts; by default, the one at the model's `name_or_path`.
        progress: called after each layer is rounded. Calibration follows, with a progress bar of its own.
    """
    config = QuantizationConfig.load(config)
    plan, swapped = plan_layers(model, config), set[str]()
    base = base_modules(model)[""].module
    get_tokenizer = partial(tokenizer_of, base, tokenizer)
    request = check_calibration("quantize_", calibration, calibration_tokens, seed, config, base, get_tokenizer)
    migration = plan_migration(model, config, {name for names, _ in plan for name in names})
    floats = [(names, model.get_submodule(names[0]), each) for names, each in plan] if request else []
    for done, (names, layer_config) in enumerate(plan, start=1):
        layer = quantize_layer(model.get_submodule(names[0]), layer_config, device)
        for name in names:
            model.set_submodule(name, layer)
        swapped.add(names[0])
        join_with_siblings(model, names[0], swapped)
        if progress:
            progress(done, len(plan))
    if request:
        calibrate_swapped(model, floats, request)
    migration.install(model)
    finish_wrappers(model)
    mark_quantized(base, config)
    set_kv_cache(base, config.kv_cache or getattr(base, "infiniops_kv_cache", None))
    return model


def quantize_layer(layer: nn.Module, config: QuantizationConfig, device: DeviceLike | None) -> nn.Module:
    """Quantize one of the layers that `plan_layers` has checked."""
    if isinstance(layer, nn.Linear):
        return QuantizedLinear.from_checked(layer, config, device)
    return quantize_experts(layer, config, device)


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
    model: nn.Module, config: QuantizationConfig, spared: Container[str] = (), caller: str = "quantize_"
) -> list[tuple[list[str], QuantizationConfig]]:
    """List each layer to swap by all of its paths. The plan holds no layer, so each is freed as it is replaced."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise TypeError(
            f"{caller}: a lone nn.Linear cannot be swapped in place; use from_float of an infiniops.nn layer"
        )
    if is_sharded(model):
        raise NotImplementedError(
            f"{caller}: the model is sharded, and its slices would round differently from the whole; give hf.load the "
            "config together with the mesh"
        )
    modules = base_modules(model)
    skipped = spared_routers({name: each.module for name, each in modules.items()}, config) | layers_read_directly(
        model
    )
    names_of: dict[nn.Module, list[str]] = {}
    for name, (_, module, _) in modules.items():
        is_linear = _is_swappable_linear(modules, name)
        if (is_linear or (name and holds_float_experts(module))) and name not in spared and name not in skipped:
            names_of.setdefault(module, []).append(name)
    plan, swapped, unknown = [], [], []
    for layer, names in names_of.items():
        seen_as = names if isinstance(layer, nn.Linear) else [pattern_name(name) for name in names]
        layer_config = config.for_layer(seen_as[0])
        if any(config.for_layer(name) != layer_config for name in seen_as):
            raise ValueError(f"{caller}: {' and '.join(names)} are one layer, but the config treats them differently")
        if layer_config and not isinstance(layer, nn.Linear) and not quantizable_form(layer):
            unknown.append(f"{names[0]} ({type(layer).__name__})")
        elif layer_config:
            _check_layer(caller, layer, names[0])
            for name in names:
                check_wrappers(f"{caller}: {name}", modules[name])
            plan.append((names, layer_config))
            swapped += seen_as
    experts = [pattern_name(name) for name in modules if name.endswith("experts")]
    _check_patterns(caller, config, [*modules, *experts], swapped)
    if unknown:
        warnings.warn(
            f"{caller}: the experts of {len(unknown)} modules, such as {unknown[0]}, stay in floating point, as "
            "nn.Experts does not compute their function; add them to the config's ignore list to silence this",
            stacklevel=3,
        )
    if not plan and (reason := _why_nothing_changes({name: each.module for name, each in modules.items()}, config)):
        warnings.warn(f"{caller}: {reason}", stacklevel=3)
    return [([modules[name].path for name in names], layer_config) for names, layer_config in plan]


def _why_nothing_changes(modules: dict[str, nn.Module], config: QuantizationConfig) -> str | None:
    """Return None for a model that already has the config's schemes."""
    schemes = {name: each.scheme for name, each in modules.items() if isinstance(each, QuantizedLinear | Experts)}
    for name, scheme in schemes.items():
        wanted = config.for_layer(pattern_name(name) if isinstance(modules[name], Experts) else name)
        if wanted and wanted.scheme != scheme:
            return f"{name} stays {scheme}, as no layer is quantized twice; for {wanted.scheme}, start from floats"
    return None if schemes else "the model has no nn.Linear that the config quantizes"


def plan_migration(model: nn.Module, config: QuantizationConfig, planned: Container[str]) -> StateMigration:
    """Note where a plan, given by its paths, differs from what version 0.1.0 did. Call this before any swap."""
    modules, migration = base_modules(model), StateMigration({}, {})
    for name, (path, module, _) in modules.items():
        if path in planned and not isinstance(module, nn.Linear):
            migration.experts[path] = without_weights(module)
        elif path not in planned and _is_swappable_linear(modules, name) and (layer_config := config.for_layer(name)):
            migration.linears[path] = layer_config
    return migration


def _check_layer(caller: str, layer: nn.Module, name: str) -> None:
    if isinstance(layer, nn.Linear):
        check_float_weight(f"{caller}: {name}", layer.weight)
    else:
        for part in WEIGHTS:
            check_float_weight(f"{caller}: {name}", getattr(layer, part), EXPERTS, name=part)
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        raise ValueError(f"{caller}: {name} has hooks, which swapping would lose; remove them or ignore it")


def is_swappable(linear: nn.Linear, parent: nn.Module) -> bool:
    """A layer cannot be swapped if it has its own forward, or a PyTorch parent that reads its weight directly."""
    read_by_parent = isinstance(parent, nn.MultiheadAttention | nn.TransformerEncoderLayer)
    return type(linear).forward is nn.Linear.forward and not read_by_parent


def _is_swappable_linear(modules: dict[str, BaseModule], name: str) -> bool:
    module = modules[name].module
    return isinstance(module, nn.Linear) and is_swappable(module, modules[name.rpartition(".")[0]].module)


def _check_patterns(caller: str, config: QuantizationConfig, names: list[str], swapped: list[str]) -> None:
    for pattern in config.overrides or ():
        if not any(matches(pattern, name) for name in swapped):
            message = f"{caller}: the override {pattern!r} matches no nn.Linear outside ignore={config.ignore}"
            if any(name.endswith(pattern_name("experts")) for name in swapped):
                message += "; a layer's experts are one module, named `experts`, whose projections share one scheme"
            raise ValueError(message)
    for pattern in config.ignore:
        if pattern not in QuantizationConfig.ignore and not any(matches(pattern, name) for name in names):
            warnings.warn(f"{caller}: the ignored pattern {pattern!r} matches no module of the model", stacklevel=4)
