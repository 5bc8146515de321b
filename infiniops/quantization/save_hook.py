"""Keeps `transformers`' own `save_pretrained` away from a model that has our layers.

Its own would write a folder that it then loads, without an error, into random weights. Importing this module wraps the
method on the class. One bound to a model would form a reference cycle, so that `del model` would free no GPU memory.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..nn import Experts, QuantizedLinear
from .adapters import has_adapter
from .config_hook import mark_config, unmarked
from .save_refusal import refuse_to_save

_original = PreTrainedModel.save_pretrained
_writer: Callable[..., Any] = refuse_to_save


def set_writer(writer: Callable[..., Any]) -> None:
    """Importing `infiniops.hf` sets the function that writes such a model. Until then, saving is refused."""
    global _writer
    _writer = writer


def install_save_hook(model: Any) -> None:
    """The model names a function of this module, so that unpickling it in another process imports the module too."""
    vars(model)["infiniops_save_hook"] = _has_our_layers
    mark_config(model.config)


def _has_our_layers(model: nn.Module) -> bool:
    """Pickled models refer to this function by name."""
    return any(isinstance(module, QuantizedLinear | Experts) for module in model.modules())


@wraps(_original)
def _save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
    """After `add_adapter` or `load_adapter`, the method writes only the adapter, which needs nothing of ours."""
    if _has_our_layers(model) and not (getattr(model, "_hf_peft_config_loaded", False) and has_adapter(model)):
        return _writer(model, *args, **options)
    with unmarked(model.config):  # A float model may have been built from a quantized one's config.
        return _original(model, *args, **options)


PreTrainedModel.save_pretrained = _save_pretrained
