"""Calibration for `quantize_`, whose model may lie on several devices and must survive a failure."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...config import QuantizationConfig
from ..adapters import add_dora_hooks, base_modules
from .calibrate import calibrate_
from .originals import Originals, layer_device, original_of
from .tokens import Calibration

Swap = tuple[list[str], nn.Module, QuantizationConfig]
"""The paths of a layer that has been rounded, the float module that it replaced, and its config."""


def calibrate_swapped(model: nn.Module, swaps: list[Swap], request: Calibration) -> None:
    """Calibrate the new layers. If that fails or is interrupted, put the float modules back."""
    originals: Originals = {}
    try:
        with ExitStack() as hooks:
            for paths, module, config in swaps:
                layer, home = model.get_submodule(paths[0]), next(module.parameters()).device
                originals[layer] = original_of(module, config)
                if layer_device(layer) != home:
                    _carry_activations(layer, home, hooks)
            for hook in add_dora_hooks(model):
                hooks.enter_context(hook)
            calibrate_(base_modules(model)[""].module, originals, request)
    except BaseException:
        for paths, module, _ in swaps:
            for path in paths:
                model.set_submodule(path, module)
        raise


def tokenizer_of(model: nn.Module, given: Any) -> Any:
    if given is not None:
        return getattr(given, "tokenizer", given)  # A processor holds one.
    advice = "give tokenizer=, or token ids in place of the texts"
    if not (name := getattr(model, "name_or_path", None)):
        raise ValueError(f"quantize_: the model names no tokenizer for the calibration texts; {advice}")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"quantize_: cannot load a tokenizer from {name} for the calibration texts; {advice}"
        ) from error


def _carry_activations(layer: nn.Module, home: torch.device, hooks: ExitStack) -> None:
    """`quantize_(device=)` moves only the layers that it swaps, and the rest of the model stays at `home`."""

    def to_layer(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(each.to(layer_device(layer)) for each in args)

    hooks.enter_context(layer.register_forward_pre_hook(to_layer))
    hooks.enter_context(layer.register_forward_hook(lambda layer, args, output: output.to(home)))
