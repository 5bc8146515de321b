"""Which models `generate` can decode. The rest are refused by name, as they would give wrong text without an error."""

import warnings
from typing import Any

from torch import Tensor

# Settings that change what `transformers` picks even when it is greedy, each with its neutral value.
_LOGIT_RULES = {"repetition_penalty": 1, "num_beams": 1, "guidance_scale": 1, "no_repeat_ngram_size": 0}
_LOGIT_RULES |= dict.fromkeys(["min_length", "min_new_tokens", "bad_words_ids", "sequence_bias", "suppress_tokens"], 0)
_LOGIT_RULES |= dict.fromkeys(["begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"], 0)


def check_model(model: Any, tokens: int) -> None:
    """Raise unless the model's only memory of earlier tokens is attention over all `tokens` of them, or a window."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or not model._supports_attention_backend:
        raise refusal(model, "an attention of its own")
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types - {"full_attention", "sliding_attention"}:
        raise refusal(model, "layers other than attention over the whole sequence")
    rope = getattr(config, "rope_parameters", None) or {}
    limits = {
        "attention in chunks": getattr(config, "attention_chunk_size", None),
        "a changing temperature": getattr(config, "attn_temperature_tuning", None) and config.floor_scale - 1,
        "a changing rotary embedding": rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"],
    }
    for feature, limit in limits.items():
        if limit and tokens > limit:
            raise refusal(model, f"{feature} past {limit} tokens")
    if tokens > (context := _context(config, rope)) > 0:
        raise ValueError(
            f"hf.generate: the prompt and new tokens take {tokens} positions, but {type(model).__name__} has {context}"
        )
    for name, neutral in _LOGIT_RULES.items():
        if (value := getattr(model.generation_config, name, None)) and value != neutral:
            warnings.warn(f"hf.generate does not apply the model's generation_config.{name}={value}", stacklevel=3)


def _context(config: Any, rope: dict[str, Any]) -> int:
    """The positions that a model has, or 0 if it does not say. A config may count them before they are scaled."""
    stated = getattr(config, "max_position_embeddings", None) or 0
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


def rope_grows(config: Any, tokens: int) -> bool:
    """Whether a text gets to where each step has frequencies of its own, which no table made beforehand holds."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "dynamic" and tokens >= config.max_position_embeddings


def check_attention(
    module: Any, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any], tokens: int
) -> None:
    """The same for what one layer asks of its attention."""
    # A model may have its window only in the mask that it does not build for us, or pass one that its mask lacks.
    masked = window_of(module.config, getattr(module, "layer_idx", None)) if hasattr(module, "config") else None
    reaches = {min(window or tokens, tokens) for window in (masked, options.get("sliding_window"))}
    lacking = {
        "a mask of its own": mask is not None,
        "values of another size than its keys": key.shape != value.shape,
        "attention that is not causal": False in (options.get("is_causal"), getattr(module, "is_causal", None)),
        f"a sliding window past {min(reaches)} tokens that its config and its attention disagree on": len(reaches) > 1,
        "a position bias": options.get("position_bias") is not None,
        "dropout, as it is in training mode": options.get("dropout"),
    }
    for feature, present in lacking.items():
        if present:
            raise refusal(module, feature)


def window_of(config: Any, layer: int | None) -> int | None:
    """The sliding window that a config gives a layer. For a layer with no number, that of any."""
    kinds = getattr(config, "layer_types", None) or ()
    slides = not kinds or "sliding_attention" in (kinds if layer is None else kinds[layer : layer + 1])
    return (slides and getattr(config, "sliding_window", None)) or None


def refusal(module: Any, feature: str) -> NotImplementedError:
    return NotImplementedError(f"hf.generate: {type(module).__name__} has {feature}, which is not implemented")
