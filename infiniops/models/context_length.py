"""A model's context length: how many positions it has, and whether a text may go beyond them."""

from typing import Any

from torch import nn


def max_positions(config: Any) -> int:
    """The context length after any RoPE scaling, or 0 if the text model's config states none."""
    stated = getattr(config, "max_position_embeddings", None) or 0
    scaled = (
        int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))
        for rope in rope_settings(config)
        if rope.get("rope_type") in ("yarn", "linear", "dynamic")
    )
    return max([stated, *scaled])


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters, of which a config has one set for the whole model or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict)]


def has_learned_positions(model: Any) -> bool:
    """Whether positions index an embedding table. A position past its end would ruin the CUDA context."""
    config, tokens = model.config.get_text_config(decoder=True), model.get_input_embeddings()
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding) and each is not tokens)
    # Some tables begin with two unused rows.
    return not getattr(config, "rope_parameters", None) and any(
        0 <= each.num_embeddings - max_positions(config) <= 2 for each in tables
    )


def check_length(model: Any, tokens: int) -> None:
    if tokens > (positions := max_positions(model.config.get_text_config(decoder=True))) > 0:
        name = type(model).__name__
        raise ValueError(f"hf.generate: the prompt and new tokens take {tokens} positions, but {name} has {positions}")
