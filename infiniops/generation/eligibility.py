"""Which calls our token loop serves. A failed check raises `Unsupported`, and the call goes to `model.generate`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..backend import Registry
from ..device import describe_device
from ..models.context_length import has_learned_positions, max_positions, rope_settings
from ..models.registry import TOKEN_LOOP_TYPES
from ..models.sliding_window import layer_types, window_of
from ..models.unsupported import Unsupported, decline_any
from ..runtime.discovery import load_backend
from ..runtime.dispatch import forced_backend
from ..utils.checks import ACTIVATIONS
from .arguments import setting
from .foreign_code import has_foreign_attention

_KEYWORDS = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
_KEYWORDS |= {"attention_mask", "generation_config", "logits_processor", "prefix_allowed_tokens_fn"}
_KEYWORDS |= {"input_ids", "stopping_criteria", "streamer", "tokenizer"}
_CACHE_OPERATORS = ("write_kv_cache", "attention_prefill", "attention_decode")


def check_call(model: Any, settings: Mapping[str, Any]) -> None:
    """Check the model and the keywords."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or not {model.config.model_type, config.model_type} <= TOKEN_LOOP_TYPES:
        raise Unsupported(f"the architecture {type(model).__name__}")
    others = [name for name, value in settings.items() if value is not None and name not in _KEYWORDS]
    others += [name for name in ("return_dict_in_generate", "token_healing") if setting(model, settings, name)]
    cache = setting(model, settings, "cache_implementation")
    missing = _missing_operators(model.device)
    decline_any(
        {
            f"the argument {', '.join(others)}": others,
            "a call with no prompt": "input_ids" not in settings,
            "beam search": (setting(model, settings, "num_beams") or 1) > 1,
            f"a {cache} cache": cache not in (None, "dynamic", "hybrid"),
            "an attention function from elsewhere": has_foreign_attention(config),
            f"the dtype {model.dtype}": model.dtype not in ACTIVATIONS,
            "a generate method of the model's own": "generate" in vars(model),
            f"a forced backend without {', '.join(missing)}": missing,
            "autocast": torch.is_autocast_enabled(model.device.type),
            "layers other than attention": {*layer_types(config)} - {"full_attention", "sliding_attention"},
        }
    )


def check_prompts(model: Any, valid: Tensor, longest: int, new: int) -> None:
    """Check the prompts. `valid` is their mask, [B, T], and the `longest` of them may get `new` more tokens."""
    config, tokens = model.config.get_text_config(decoder=True), longest + new
    chunk = getattr(config, "attention_chunk_size", None)
    decline_any(
        {
            "a length that leaves no room for a token": new < 1,
            "a prompt that ends in padding": not valid[:, -1].all(),
            # In `transformers`, such padding takes up room in the window.
            "a sliding window over padding inside a prompt": window_of(config, None)
            and (valid[:, 1:] < valid[:, :-1]).any(),
            "attention in chunks": chunk and tokens > chunk,
            "a rotary embedding that changes with the text's length": _rope_changes(config, tokens),
            "a text that may outrun its learned positions": tokens > max_positions(config) > 0
            and has_learned_positions(model),
        }
    )


def check_prepared(generation_config: Any, criteria: Any, max_length: int) -> None:
    """Check the config and the stopping criteria that `model.generate` has made from the settings."""
    mode = generation_config.get_generation_mode().value
    decline_any(
        {
            mode.replace("_", " "): mode not in ("greedy_search", "sample"),
            "a stopping criterion that raises the length": criteria.max_length > max_length,
        }
    )


def _missing_operators(device: torch.device) -> list[str]:
    """The loop's operators that a forced backend lacks. One that cannot run on the device raises at its first call."""
    registry = load_backend(name, describe_device(device)) if (name := forced_backend()) else None
    if not isinstance(registry, Registry):
        return []
    return [operator for operator in _CACHE_OPERATORS if operator not in registry.implementations]


def _rope_changes(config: Any, tokens: int) -> bool:
    """Whether a text of this length reaches the point where the RoPE frequencies change."""
    return any(
        ("dynamic" in rope.get("rope_type", "") and tokens >= config.max_position_embeddings)
        or (
            (rope.get("rope_type") == "longrope" or "long_mscale" in rope)  # PhiMoE switches its scale with any type.
            and tokens > rope.get("original_max_position_embeddings", tokens)
        )
        for rope in rope_settings(config)
    )
