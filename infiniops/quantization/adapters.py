"""PEFT's wrappers around a model's layers: seeing through them, and running LoRA over a quantized base layer.

PEFT's LoRA layer calls its `base_layer` and adds the low-rank update, so a quantized layer can take that place. PEFT is
imported here only if the program has imported it already, as no model can have its wrappers otherwise.
"""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..nn.quantized_linear import QuantizedLinear

_VARIANTS = ("DoraLinearVariant", "ALoraLinearVariant")
"""The variants of LoRA that are verified over quantized layers. Others may read or rewrite the float weight."""


class BaseModule(NamedTuple):
    """A module of the base model, which is the model as it was before PEFT wrapped any of it."""

    path: str
    """Its name for `get_submodule`, such as `base_model.model.lm_head.base_layer`."""
    module: nn.Module
    wrappers: tuple[Any, ...]
    """PEFT's modules directly around it, outermost first."""


def base_modules(model: nn.Module) -> dict[str, BaseModule]:
    """Return the modules by their names in the base model, such as `lm_head`. The adapters' modules are left out."""
    return dict(_walk(model, "", "", _wrapped_children()))


def has_adapter(model: nn.Module) -> bool:
    return any(each.wrappers for each in base_modules(model).values())


def check_wrappers(what: str, layer: BaseModule) -> None:
    """Refuse to quantize a layer whose adapter needs the float weight."""
    for wrapper in layer.wrappers:
        from peft.tuners import lora
        from peft.utils import ModulesToSaveWrapper

        if isinstance(wrapper, ModulesToSaveWrapper):
            continue
        variants = [type(each).__name__ for each in getattr(wrapper, "lora_variant", {}).values()]
        others = [f"{type(wrapper).__module__}.{type(wrapper).__name__}"] * (type(wrapper) is not lora.Linear)
        for other in others + [each for each in variants if each not in _VARIANTS]:
            raise NotImplementedError(
                f"{what} has an adapter of the kind {other}, but only LoRA, DoRA and aLoRA run over a quantized "
                "layer; add the layer to the config's ignore list, or merge the adapter into the float model"
            )
        if wrapper.merged:
            raise ValueError(
                f"{what} has a merged adapter, which could not be unmerged once it is quantized; call "
                "unmerge_adapter() or merge_and_unload() first"
            )


def finish_wrappers(model: nn.Module) -> None:
    """Make DoRA work over the quantized layers, and make merging fail before it changes any layer."""
    modules = base_modules(model).values()
    add_dora_hooks(model)
    for layer in (layers := _lora_over_quantized(model)):
        vars(layer)["merge"] = _refuse_to_merge
    for wrapper in (wrapper for each in modules for wrapper in each.wrappers):
        if layers and hasattr(type(wrapper), "merge_and_unload"):
            vars(wrapper).update(merge_and_unload=_refuse_to_merge, merge_adapter=_refuse_to_merge)


def add_dora_hooks(model: nn.Module) -> list[RemovableHandle]:
    return [
        magnitude.register_forward_pre_hook(_dequantize_for_dora, with_kwargs=True)
        for layer in _lora_over_quantized(model)
        for magnitude in layer.lora_magnitude_vector.values()
        if _dequantize_for_dora not in magnitude._forward_pre_hooks.values()
    ]


def _lora_over_quantized(model: nn.Module) -> list[Any]:
    quantized = [each for each in base_modules(model).values() if isinstance(each.module, QuantizedLinear)]
    return [wrapper for each in quantized for wrapper in each.wrappers if "lora_A" in wrapper._modules]


def _refuse_to_merge(*args: object, **kwargs: object) -> NoReturn:
    """Pickled models refer to this function by name."""
    raise NotImplementedError(
        "an adapter cannot be merged into quantized layers, as rounding would lose much of it: keep it unmerged, or "
        "merge it into the float model and quantize the result"
    )


def _dequantize_for_dora(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DoRA takes the row norms of the base weight in every call. Pickled models refer to this function by name."""
    base = kwargs["base_layer"]
    return args, kwargs | {"base_layer": SimpleNamespace(weight=base.dequantize(), bias=base.bias)}


def _wrapped_children() -> dict[type, str]:
    """Return the name of the child that each kind of PEFT's wrappers stands for."""
    if sys.modules.get("peft") is None:
        return {}
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    return {
        PeftModel: "base_model",
        PeftMixedModel: "base_model",
        BaseTuner: "model",
        BaseTunerLayer: "base_layer",
        ModulesToSaveWrapper: "original_module",
        TrainableTokensWrapper: "token_adapter",
    }


def _walk(module: nn.Module, name: str, path: str, wrapped: dict[type, str]) -> Iterator[tuple[str, BaseModule]]:
    wrappers: list[nn.Module] = []
    while inner := next((child for kind, child in wrapped.items() if isinstance(module, kind)), None):
        wrappers.append(module)
        module, path = module.get_submodule(inner), _join(path, inner)
    yield name, BaseModule(path, module, tuple(wrappers))
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, _join(name, key), _join(path, key), wrapped)


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
