"""The token loop."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import INDICES, Checks
from .attention import our_attention
from .decoder import Decoder
from .sampling import Sampler
from .support import check_model


def generate(
    model: Any,
    input_ids: Tensor,
    max_new_tokens: int = 64,
    *,
    attention_mask: Tensor | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    streamer: Any = None,
) -> Tensor:
    """Return each prompt followed by its new tokens, decoding through a paged cache and a captured graph.

    A sequence ends at one of `model.generation_config.eos_token_id`, and is then padded until all have ended. The
    cache and the graph are kept for the model's next call; calls on one model take turns.

    Args:
        model: a `transformers` causal language model.
        input_ids: [B, T], padded on the left.
        max_new_tokens: the most tokens to add.
        attention_mask: [B, T], 0 for padding. Without it, leading pad ids are padding.
        temperature: 0 is greedy.
        top_k: when sampling, keep this many of the likeliest tokens.
        top_p: when sampling, keep the fewest likeliest tokens that have this much probability.
        seed: makes sampling repeatable.
        streamer: a `transformers` streamer; it is given the prompt, then each new token.
    """
    try:
        positions = _prompt_positions(model, input_ids, attention_mask)
        if type(max_new_tokens) is not int or max_new_tokens < 0:
            raise ValueError(
                Checks("hf.generate").wrong("max_new_tokens", "an integer from 0 up", repr(max_new_tokens))
            )
        length = int(positions.max()) + 1 + max_new_tokens
        check_model(model, length)
        sampler = Sampler(temperature, top_k, top_p, seed, model.device)
        pieces = [input_ids.to(model.device, torch.int64)]
        if streamer is not None:
            streamer.put(input_ids.cpu())
        with our_attention(model), torch.inference_mode(), torch.autocast(model.device.type, enabled=False):
            tokens = _tokens(Decoder.for_model(model, len(input_ids), length), pieces[0], positions, length, sampler)
            for token in islice(_until_stopped(tokens, model.generation_config), max_new_tokens):
                pieces.append(token)
                if streamer is not None:
                    streamer.put(token[:, 0].cpu())
        return torch.cat(pieces, dim=1)
    finally:
        if streamer is not None:  # Also after an error, or a reader in another thread would wait forever.
            streamer.end()


def _tokens(decoder: Decoder, prompt: Tensor, positions: Tensor, length: int, sampler: Sampler) -> Iterator[Tensor]:
    """New tokens [B, 1], without end. Each step runs only when its token is asked for."""
    token, position = sampler(decoder.prefill(prompt, positions, length)), positions[:, -1:]
    while True:
        yield token
        position = position + 1
        token = sampler(decoder.decode(token, position))


def _until_stopped(tokens: Iterator[Tensor], config: Any) -> Iterator[Tensor]:
    if not (stop_ids := _stop_ids(config)):
        yield from tokens
        return
    padding = stop_ids[0] if config.pad_token_id is None else config.pad_token_id
    stopped = None
    for token in tokens:
        if stopped is None:
            stopped, stops = torch.zeros_like(token, dtype=torch.bool), token.new_tensor(stop_ids)
        yield token.masked_fill(stopped, padding)
        stopped |= (token == stops).any(dim=1, keepdim=True)
        if stopped.all():
            return


def _stop_ids(config: Any) -> list[int]:
    return torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()


def _implied_mask(config: Any, input_ids: Tensor) -> Tensor:
    """A prompt's leading pad ids are padding, unless that id also ends texts, and so may begin one."""
    live = torch.ones_like(input_ids)
    if getattr(config, "pad_token_id", None) is not None and config.pad_token_id not in _stop_ids(config):
        live[:, :-1] = (input_ids[:, :-1] != config.pad_token_id).cumsum(dim=1)
    return live


def _prompt_positions(model: Any, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Check the prompts, and number their tokens from 0; padding gets -1."""
    check = Checks("hf.generate")
    check.tensor("input_ids", input_ids, INDICES, ("B", "T"))
    if not input_ids.numel():
        raise ValueError(check.wrong("input_ids", "at least one token", f"the shape {list(input_ids.shape)}"))
    vocabulary = model.get_input_embeddings().num_embeddings
    if (bad := input_ids[(input_ids < 0) | (input_ids >= vocabulary)]).numel():
        raise ValueError(check.wrong("input_ids", f"from 0 to {vocabulary - 1}", int(bad[0])))
    config = getattr(model, "generation_config", None)
    live = _implied_mask(config, input_ids) if attention_mask is None else torch.as_tensor(attention_mask)
    if live.shape != input_ids.shape:
        raise ValueError(check.wrong("attention_mask", f"of shape {list(input_ids.shape)}", list(live.shape)))
    live = live.to(model.device) != 0
    if not live[:, -1].all():
        raise ValueError(check.wrong("attention_mask", "padded on the left", "a prompt that ends in padding"))
    return (live.cumsum(dim=1) - 1).where(live, -1)
