"""The token loop."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import INDICES, Checks
from .attention import our_attention
from .decoder import Decoder
from .readback import read_back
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
    cache and the graph are kept for the model's next call; calls on one model take turns. Every rank of a sharded
    model makes the same call, and gets the same tokens.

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
        if not getattr(model, "generation_config", None):
            raise TypeError(f"hf.generate: model must be a causal language model, got {type(model).__name__}")
        positions, check = _prompt_positions(model, input_ids, attention_mask), Checks("hf.generate")
        if (max_new_tokens := check.integer("max_new_tokens", max_new_tokens)) < 0:
            raise ValueError(check.wrong("max_new_tokens", "an integer from 0 up", max_new_tokens))
        length = int(positions.max()) + 1 + max_new_tokens
        check_model(model, length)
        sampler = Sampler(temperature, top_k, top_p, seed, model.device)
        prompts, config, new = input_ids.to("cpu", torch.int64), model.generation_config, []
        if streamer is not None:
            streamer.put(input_ids.cpu())
        with our_attention(model), torch.inference_mode(), torch.autocast(model.device.type, enabled=False):
            tokens = _tokens(Decoder.for_model(model, len(prompts), length), prompts, positions, length, sampler)
            with closing(read_back(islice(tokens, max_new_tokens))) as values:
                for token in _until_stopped(values, config, model.dtype):
                    new.append(token)
                    if streamer is not None:
                        streamer.put(prompts.new_tensor(token))
        return torch.cat([prompts, prompts.new_tensor(new).view(len(new), len(prompts)).T], dim=1).to(model.device)
    finally:
        if streamer is not None:  # Also after an error, or a reader in another thread would wait forever.
            streamer.end()


def _tokens(decoder: Decoder, prompts: Tensor, positions: Tensor, length: int, sampler: Sampler) -> Iterator[Tensor]:
    """Each step's `agreed_outcome`, without end. A step runs only when it is asked for, and overwrites the last."""
    logits = decoder.prefill(prompts, positions, length)
    while True:
        if not sampler.greedy:
            decoder.tokens.copy_(sampler(logits))
        yield decoder.agreed_outcome()
        logits = decoder.decode()


def _until_stopped(outcomes: Iterator[list[list[int]]], config: Any, dtype: torch.dtype) -> Iterator[list[int]]:
    stop_ids, stopped = _stop_ids(config), set[int]()
    for token, failed in outcomes:
        if any(nan and row not in stopped for row, nan in enumerate(failed)):
            raise RuntimeError(f"hf.generate: the logits are NaN: a weight is damaged, or {dtype} overflows")
        padding = stop_ids[0] if stopped and config.pad_token_id is None else config.pad_token_id
        yield [padding if row in stopped else each for row, each in enumerate(token)]
        stopped.update(row for row, each in enumerate(token) if each in stop_ids)
        if len(stopped) == len(token):
            return


def _stop_ids(config: Any) -> list[int]:
    try:
        return torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
    except (TypeError, ValueError):
        got = repr(config.eos_token_id)
        raise ValueError(Checks("hf.generate").wrong("generation_config.eos_token_id", "integers", got)) from None


def _implied_mask(config: Any, input_ids: Tensor) -> Tensor:
    """A prompt's leading pad ids are padding, unless that id also ends texts, and so may begin one."""
    live = torch.ones_like(input_ids)
    if config.pad_token_id is not None and config.pad_token_id not in _stop_ids(config):
        live[:, :-1] = (input_ids[:, :-1] != config.pad_token_id).cumsum(dim=1)
    return live


def _prompt_positions(model: Any, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Check the prompts, and number their tokens from 0; padding gets -1. The result is on the CPU."""
    check = Checks("hf.generate")
    check.tensor("input_ids", input_ids, INDICES, ("B", "T"))
    if not input_ids.numel():
        raise ValueError(check.wrong("input_ids", "at least one token", f"the shape {list(input_ids.shape)}"))
    input_ids, vocabulary = input_ids.cpu(), model.get_input_embeddings().num_embeddings
    if (bad := input_ids[(input_ids < 0) | (input_ids >= vocabulary)]).numel():
        raise ValueError(check.wrong("input_ids", f"from 0 to {vocabulary - 1}", int(bad[0])))
    live = (
        _implied_mask(model.generation_config, input_ids) if attention_mask is None else torch.as_tensor(attention_mask)
    )
    if live.shape != input_ids.shape:
        raise ValueError(check.wrong("attention_mask", f"of shape {list(input_ids.shape)}", list(live.shape)))
    live = live.cpu() != 0
    if not live[:, -1].all():
        raise ValueError(check.wrong("attention_mask", "padded on the left", "a prompt that ends in padding"))
    return (live.cumsum(dim=1) - 1).where(live, -1)
