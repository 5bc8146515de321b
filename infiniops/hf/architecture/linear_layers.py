"""Finds the linear layers of a `transformers` model, and those among them that can be quantized."""

from collections.abc import Collection
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...config import QuantizationConfig
from ...nn import Experts
from ...quantization.convert import is_swappable
from ...quantization.experts import config_for_experts, quantizable_form, spared_routers
from ...quantization.weight_access import layers_read_directly
from .model_classes import outside_language_model


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    """Return N and K of each layer that a quantized layer can replace."""
    shapes = {}
    for name, module in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, Conv1D):
            shapes[name] = (module.nf, module.nx)
        elif isinstance(module, nn.Linear) and (is_swappable(module, parent) or _is_falcon_linear(module)):
            shapes[name] = (module.out_features, module.in_features)
    return shapes


def left_in_floating_point(model: Any) -> set[str]:
    """Return the layers that `hf.load` does not quantize, whatever the config says."""
    return outside_language_model(model) | layers_read_directly(model)


def layer_configs(
    model: Any, config: QuantizationConfig, quantized: Collection[str] = ()
) -> dict[str, QuantizationConfig | None]:
    """Return what a config asks of each layer and experts module that `hf.load` may quantize, or is in `quantized`."""
    modules = dict(model.named_modules())
    skipped = (left_in_floating_point(model) | spared_routers(modules, config)).difference(quantized)
    configs = {name: config.for_layer(name) for name in (*linear_shapes(model), *quantized)}
    for name, module in modules.items():
        if isinstance(module, Experts) or quantizable_form(module):
            configs[name] = config_for_experts(config, name)
    return {name: each for name, each in configs.items() if name not in skipped}


def turn_into_linear(model: nn.Module, name: str) -> None:
    """Replace GPT-2's `Conv1D`, which stores its weight transposed, or Falcon's layer with a plain `nn.Linear`."""
    module: Any = model.get_submodule(name)
    if isinstance(module, Conv1D) or _is_falcon_linear(module):
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta").eval()
        linear.weight, linear.bias = nn.Parameter(weight), module.bias
        model.set_submodule(name, linear)


def _is_falcon_linear(module: nn.Module) -> bool:
    """Falcon's layer overrides `forward` only to add the bias in a separate step."""
    return type(module).__name__ == "FalconLinear"
