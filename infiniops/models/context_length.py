"""How many positions a model has."""

from typing import Any

from torch import nn


def limit(config: Any) -> int:
    """The count in a text model's config, or 0 if it gives none. It may count them before they are scaled."""
    stated = getattr(config, "max_position_embeddings", None) or 0
    scaled = (
        int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))
        for rope in rope_settings(config)
        if rope.get("rope_type") in ("yarn", "linear", "dynamic")
    )
    return max([stated, *scaled])


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the whole model, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict)]


def is_learned(model: Any) -> bool:
    """Whether positions are rows of a table. One past its end is then an indexing error, which ruins a CUDA context."""
    config, tokens = model.config.get_text_config(decoder=True), model.get_input_embeddings()
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding) and each is not tokens)
    # Some tables begin with two unused rows.
    return not getattr(config, "rope_parameters", None) and any(
        0 <= each.num_embeddings - limit(config) <= 2 for each in tables
    )


def check_length(model: Any, tokens: int) -> None:
    if tokens > (positions := limit(model.config.get_text_config(decoder=True))) > 0:
        name = type(model).__name__
        raise ValueError(f"hf.generate: the prompt and new tokens take {tokens} positions, but {name} has {positions}")
