"""`generate`: a fast path of `model.generate`."""

import logging
from typing import Any

import torch
from torch import Tensor

from ..generation.arguments import checked_inputs, checked_seed, checked_settings
from ..generation.fallback import through_transformers
from ..generation.token_loop import through_our_loop
from ..models.unsupported import Unsupported

_log = logging.getLogger(__name__)


def generate(
    model: Any,
    input_ids: Tensor | None = None,
    max_new_tokens: int | None = None,
    *,
    seed: int | None = None,
    **settings: Any,
) -> Any:
    """Return what `model.generate(input_ids, max_new_tokens=..., do_sample=False, **settings)` returns, sooner.

    It decodes through a paged cache and a captured graph, which are kept for the model's next call. Whatever that loop
    does not serve goes through `model.generate`; the logger `infiniops.hf` says which ran, at the level INFO. Every
    rank of a sharded model makes the same call, and gets the same tokens.

    Args:
        model: a `transformers` model that can generate.
        input_ids: [B, T], padded on the left.
        max_new_tokens: the most tokens to add: 64, unless the settings give a length.
        seed: makes sampling repeatable, and leaves PyTorch's global generator alone.
        settings: any keywords of `model.generate`. It samples when given `do_sample=True` or a `temperature` above 0,
            or `top_k`, `top_p` or `min_p` with no `temperature`. The model's `generation_config` gives the rest.
    """
    try:
        if not getattr(model, "generation_config", None):
            raise TypeError(f"hf.generate: model must be a causal language model, got {type(model).__name__}")
        inputs = checked_inputs(model, input_ids, checked_settings(max_new_tokens, settings))
        generator = None if (seed := checked_seed(seed)) is None else torch.Generator(model.device).manual_seed(seed)
        if inputs.get("max_new_tokens") == 0 and "input_ids" in inputs:
            return _prompts_alone(inputs["input_ids"], inputs.get("streamer"))
        try:
            output = through_our_loop(model, inputs, generator)
        except Unsupported as feature:
            _log.info("Decoding loop: transformers' model.generate, because of %s", str(feature))
        else:
            _log.info("Decoding loop: InfiniOps' fast path")
            return output
        return through_transformers(model, inputs, generator)
    except BaseException:
        if settings.get("streamer") is not None:  # Otherwise a reader in another thread would wait forever.
            settings["streamer"].end()
        raise


def _prompts_alone(input_ids: Tensor, streamer: Any) -> Tensor:
    """Serve a call for no new tokens, which `transformers` refuses."""
    if streamer is not None:
        streamer.put(input_ids.cpu())
        streamer.end()
    return input_ids.clone()
