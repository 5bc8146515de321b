"""Which calls our loop serves. Each check raises `Unsupported`, and the call then goes through `model.generate`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..models.context_length import is_learned, limit, rope_settings
from ..models.registry import MODEL_TYPES
from ..ops.attention_decode import LARGEST_HEAD_DIM
from ..utils.checks import ACTIVATIONS
from .arguments import setting
from .foreign_code import has_foreign_attention

_KEYWORDS = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
_KEYWORDS |= {"attention_mask", "generation_config", "logits_processor", "prefix_allowed_tokens_fn"}
_KEYWORDS |= {"input_ids", "stopping_criteria", "streamer", "tokenizer"}


class Unsupported(Exception):
    """Its message is what the call has, such as "a forward hook"."""


def check_call(model: Any, settings: Mapping[str, Any]) -> None:
    """For the model and the keywords."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or not {model.config.model_type, config.model_type} <= MODEL_TYPES:
        raise Unsupported(f"the architecture {type(model).__name__}")
    others = [name for name, value in settings.items() if value is not None and name not in _KEYWORDS]
    others += [name for name in ("return_dict_in_generate", "token_healing") if setting(model, settings, name)]
    cache = setting(model, settings, "cache_implementation")
    _decline(
        {
            f"the argument {', '.join(others)}": others,
            "a call with no prompt": "input_ids" not in settings,
            "beam search": (setting(model, settings, "num_beams") or 1) > 1,
            f"a {cache} cache": cache not in (None, "dynamic", "hybrid"),
            "an attention function from elsewhere": has_foreign_attention(config),
            f"the dtype {model.dtype}": model.dtype not in ACTIVATIONS,
            "a generate method of the model's own": "generate" in vars(model),
            "autocast": torch.is_autocast_enabled(model.device.type),
            "layers other than attention": {*_layer_types(config)} - {"full_attention", "sliding_attention"},
        }
    )


def check_prompts(model: Any, live: Tensor, longest: int, new: int) -> None:
    """For prompts whose mask is `live`, [B, T], and which may get this many `new` tokens."""
    config, tokens = model.config.get_text_config(decoder=True), longest + new
    chunk = getattr(config, "attention_chunk_size", None)
    _decline(
        {
            "a length that leaves no room for a token": new < 1,
            "a prompt that ends in padding": not live[:, -1].all(),
            # In `transformers`, such padding takes up room in the window.
            "a sliding window over padding inside a prompt": window_of(config, None)
            and (live[:, 1:] < live[:, :-1]).any(),
            "attention in chunks": chunk and tokens > chunk,
            "a rotary embedding that changes with the text's length": _rope_changes(config, tokens),
            "a text that may outrun its learned positions": tokens > limit(config) > 0 and is_learned(model),
        }
    )


def check_prepared(generation_config: Any, criteria: Any, max_length: int) -> None:
    """For what `model.generate` has made of the settings."""
    mode = generation_config.get_generation_mode().value
    _decline(
        {
            mode.replace("_", " "): mode not in ("greedy_search", "sample"),
            "a stopping criterion that raises the length": criteria.max_length > max_length,
        }
    )


def check_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any], tokens: int
) -> None:
    """For what one layer asks of its attention."""
    # A model may have its window only in the mask that it does not build for us, or pass one that its mask lacks.
    masked = window_of(module.config, getattr(module, "layer_idx", None)) if hasattr(module, "config") else None
    reaches = {min(window or tokens, tokens) for window in (masked, options.get("sliding_window"))}
    _decline(
        {
            "a mask of the model's own": mask is not None,
            "values of another size than the keys": key.shape != value.shape,
            f"heads wider than {LARGEST_HEAD_DIM}": key.shape[-1] > LARGEST_HEAD_DIM,
            "queries, keys and values of different dtypes": not query.dtype == key.dtype == value.dtype,
            "attention that is not causal": False in (options.get("is_causal"), getattr(module, "is_causal", None)),
            "a sliding window that only the mask applies, or only the attention": len(reaches) > 1,
            "a position bias": options.get("position_bias") is not None,
            "dropout, as the model is in training mode": options.get("dropout"),
        }
    )


def window_of(config: Any, layer: int | None) -> int | None:
    """The sliding window that a config gives a layer. For a layer with no number, that of any."""
    kinds = _layer_types(config)
    slides = not kinds or "sliding_attention" in (kinds if layer is None else kinds[layer : layer + 1])
    return (slides and getattr(config, "sliding_window", None)) or None


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or []


def _rope_changes(config: Any, tokens: int) -> bool:
    """Whether a text may get to where its frequencies are no longer those that it began with."""
    return any(
        ("dynamic" in rope.get("rope_type", "") and tokens >= config.max_position_embeddings)
        or (rope.get("rope_type") == "longrope" and tokens > rope["original_max_position_embeddings"])
        for rope in rope_settings(config)
    )


def _decline(features: Mapping[str, object]) -> None:
    for feature, present in features.items():
        if present:
            raise Unsupported(feature)
