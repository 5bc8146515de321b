"""Which models `generate` can decode. The rest are refused by name, as they would give wrong text without an error."""

from typing import Any


def check_supported(model: Any, tokens: int) -> None:
    """Raise unless the model's only memory of earlier tokens is plain attention over all `tokens` of them."""
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)

    def refuse(feature: str) -> NotImplementedError:
        return NotImplementedError(f"hf.generate: {name} has {feature}, which is not implemented yet")

    if model.config.is_encoder_decoder or not model._supports_attention_backend:
        raise refuse("an attention of its own")
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types - {"full_attention", "sliding_attention"}:
        raise refuse("layers other than attention over the whole sequence")
    window = getattr(config, "sliding_window", None)
    if window and tokens > window and layer_types != {"full_attention"}:
        raise refuse(f"a sliding window of {window} tokens, shorter than the {tokens} asked for")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and tokens > (short := rope.get("original_max_position_embeddings", 0)):
        raise refuse(f"a rotary embedding that changes past {short} tokens")
    context = getattr(config, "max_position_embeddings", None)
    if context and tokens > context:
        raise ValueError(f"hf.generate: the prompt and new tokens take {tokens} positions, but {name} has {context}")
