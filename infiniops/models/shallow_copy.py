"""Shallow copies of a model, which let a call replace modules without changing what other threads see."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from torch import nn


def private_rotaries(model: nn.Module) -> dict[str, nn.Module]:
    """Copy the rotary embeddings that rewrite their frequencies for each text's length, and return them by name."""
    copies = {}
    for name, module in model.named_modules(remove_duplicate=False):
        kinds = str(vars(module).get("rope_type"))  # It may be a dict with an entry for each type of layer.
        if "dynamic" in kinds or "longrope" in kinds:
            copies[name] = copy(module)
            copies[name]._buffers = {
                key: each if each is None or "original" in key else each.clone()
                for key, each in module._buffers.items()
            }
    return copies


def with_submodules(model: Any, replacements: Mapping[str, nn.Module]) -> Any:
    """Return the model with these submodules in place of its own. Only their ancestors are copied, shallowly."""
    for name, module in replacements.items():
        child, _, rest = name.partition(".")
        inner = with_submodules(model._modules[child], {rest: module}) if rest else module
        model = with_children(model, model._modules | {child: inner})
    return model


def with_children(module: nn.Module, children: Mapping[str, Any]) -> Any:
    """Return a shallow copy with these children, which shares the module's tensors and hooks."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), _modules=children)
    return copied
