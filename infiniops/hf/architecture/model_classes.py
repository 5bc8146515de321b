"""Chooses the `transformers` class and config for a checkpoint, and finds the model's head and towers."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_MAPPINGS = ("MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")


def model_class(config: Any) -> Any:
    """Return the class that the config names. If `transformers` lacks it, as with custom code, go by the model type."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, PreTrainedModel) and _accepts_config(named, config):
            return named
    for task in _MAPPINGS:
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            return mapping[type(config)]
    raise ValueError(f"its architectures, {config.architectures}, name no class for the model type {config.model_type}")


def text_only_class(config: Any) -> Any:
    """Return the causal language model inside a multimodal one, if `transformers` loads it from the same checkpoint."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal if causal and not isinstance(config, causal.config_class) else None


def config_for(kind: Any, config: Any) -> Any:
    """A text-only class takes only the text part of a multimodal model's config."""
    text = config.get_text_config(decoder=True)
    return text if not isinstance(config, kind.config_class) and isinstance(text, kind.config_class) else config


def outside_language_model(model: Any) -> set[str]:
    """Return the modules of vision and audio towers and their projectors, which are not under the text config."""
    text, outside = type(model.config.get_text_config(decoder=True)), set[str]()
    for name, module in model.named_modules(remove_duplicate=False):
        config = getattr(module, "config", None)
        if not isinstance(config, text) if isinstance(config, PreTrainedConfig) else name.rpartition(".")[0] in outside:
            outside.add(name)
    return outside - {head_name(model)}


def head_name(model: Any) -> str | None:
    head: nn.Module | None = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)


def configs_of(config: Any) -> list[Any]:
    """Return a config and its sub-configs at any depth."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(each for part in parts if isinstance(part, PreTrainedConfig) for each in configs_of(part))]


def untie_embeddings(config: Any) -> None:
    """A multimodal model may have the setting in either config."""
    config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False


def _accepts_config(kind: Any, config: Any) -> bool:
    return isinstance(kind.config_class, type) and isinstance(config_for(kind, config), kind.config_class)
