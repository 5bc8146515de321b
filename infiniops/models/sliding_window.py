"""Which layers of a model attend through a sliding window, according to its config."""

from typing import Any


def window_of(config: Any, layer: int | None) -> int | None:
    """The window of the layer with this index. With no index, it is the window of any layer that has one."""
    kinds = layer_types(config)
    slides = not kinds or "sliding_attention" in (kinds if layer is None else kinds[layer : layer + 1])
    return (slides and getattr(config, "sliding_window", None)) or None


def layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or []
