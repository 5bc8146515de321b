"""Refuses an adapter that PEFT's own loaders would put on our layers, before they change the model.

PEFT has no public way to add a class of layers to those that it wraps. Left alone, it fails halfway without naming a
remedy, or, for "all-linear" and `modules_to_save`, passes over our layers without a word.
"""

import sys
from collections.abc import Iterable
from copy import copy
from functools import cache, wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..nn import Experts, QuantizedLinear
from .adapters import base_modules
from .experts import WEIGHTS


@cache
def install_peft_hook() -> None:
    """PEFT may be imported later, as `load_adapter` does. Its tuner takes the model as a submodule before it works."""
    register_module_module_registration_hook(_notice_tuner)


def _notice_tuner(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and (tuners := sys.modules.get("peft.tuners.tuners_utils")):
        _wrap_injection(tuners.BaseTuner)


@cache
def _wrap_injection(kind: Any) -> None:
    inject = kind.inject_adapter

    @wraps(inject)
    def inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
        if name := _first_quantized_target(tuner, model, tuner.peft_config[adapter_name]):
            raise NotImplementedError(
                f"PEFT cannot put an adapter on {name}, which InfiniOps has already quantized. Load a saved adapter "
                "with infiniops.hf.load(name, config, adapter=folder), or add the adapter to the float model and then "
                "call infiniops.quantize_"
            )
        return inject(tuner, model, adapter_name, *args, **options)

    kind.inject_adapter = inject_adapter


def _first_quantized_target(tuner: Any, model: Any, config: Any) -> str | None:
    """A layer that already has a wrapper can take another adapter."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not any(isinstance(module, QuantizedLinear | Experts) for module in model.modules()):
        return None
    config, saved = copy(config), getattr(config, "modules_to_save", None) or ()
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if getattr(config, "target_modules", None) is None and not getattr(config, "target_parameters", None):
        config.target_modules = getattr(tuner, "target_module_mapping", {}).get(model_type)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for name, (_, layer, wrappers) in base_modules(model).items():
        if isinstance(layer, Experts) and _targets_experts(config, name, saved, model_type):
            return name
        if isinstance(layer, QuantizedLinear) and not wrappers:
            is_target = config.target_modules and check_target_module_exists(config, name)
            is_saved = any(f".{each}." in f".{name}." for each in saved)
            if is_target or is_saved or (config.target_modules == "all-linear" and layer is not head):
                return name
    return None


def _targets_experts(config: Any, name: str, saved: Iterable[str], model_type: str | None) -> bool:
    """PEFT selects the stacks as parameters, or by the names that each expert's layers had in `transformers` 4.

    A family that is published with stacks, as gpt-oss is, had no such layers, and PEFT passes over those names.
    """
    from peft.tuners.tuners_utils import check_target_module_exists
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    rules = get_checkpoint_conversion_mapping(model_type) or ()
    had_layers = any("experts.*." in each for rule in rules for each in rule.source_patterns)
    parameters = getattr(config, "target_parameters", None) or ()
    layers = [f"{name}.0.{each}" for each in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3") if had_layers]
    return (
        any(f".{name}.{stack}".endswith(f".{each}") for stack in WEIGHTS for each in parameters)
        or any(f".{each}." in f".{name}." for each in saved)
        or bool(config.target_modules and any(check_target_module_exists(config, each) for each in layers))
    )
