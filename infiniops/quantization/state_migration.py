"""Loads a state dict of version 0.1.0 into a model that the same config now quantizes differently.

That version left experts in floating point, and quantized every linear layer that its config covered: routers, towers
and layers whose weight the model reads too. The state's values must not change, so the model's modules do.
"""

import warnings
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..config import QuantizationConfig
from ..nn import Experts, QuantizedLinear

_CODES = (".weight_codes", ".weight_packed")


def without_weights(experts: nn.Module, device: torch.device | str = "meta") -> nn.Module:
    """Return a copy of a float experts module whose parameters are uninitialized."""
    empty = copy(experts)
    vars(empty).update({name: copy(each) for name, each in vars(experts).items() if isinstance(each, dict | set)})
    for name, parameter in experts.named_parameters(recurse=False):
        setattr(empty, name, nn.Parameter(torch.empty_like(parameter, device=device), requires_grad=False))
    return empty


@dataclass(eq=False)
class StateMigration:
    """A `load_state_dict` pre-hook. Pickled models refer to this class by name."""

    linears: dict[str, QuantizationConfig]
    """The layers that stay in floating point although the config covers them, by their paths."""
    experts: dict[str, nn.Module]
    """The float modules that `Experts` replaced, without their weights, by their paths."""

    def install(self, model: nn.Module) -> None:
        if self.linears or self.experts:
            model.register_load_state_dict_pre_hook(self)

    def __call__(self, model: nn.Module, state: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if not any(
            key.endswith(_CODES) for key in state
        ):  # The state of a float model is refused, and changes nothing.
            return
        modules = dict(model.named_modules(remove_duplicate=False))
        for path, config in self.linears.items():
            if isinstance(layer := modules.get(path), nn.Linear) and any(
                prefix + path + end in state for end in _CODES
            ):
                model.set_submodule(path, QuantizedLinear.from_checked(layer, config, None))
        for path, experts in self.experts.items():
            if not isinstance(modules.get(path), Experts) or f"{prefix}{path}.down_proj" not in state:
                continue
            warnings.warn(
                "load_state_dict: the state has experts in floating point, as version 0.1.0 left them, so the model "
                "now has too; call quantize_ again to quantize them",
                stacklevel=1,  # The message is then shown once, and not for each layer.
            )
            floats = without_weights(experts, next(modules[path].buffers()).device)
            model.set_submodule(path, floats.to(getattr(model, "dtype", None)).train(modules[path].training))
