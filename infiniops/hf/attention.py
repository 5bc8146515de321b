"""A model's own forward pass, with its layers calling our attention.

The model runs without a `transformers` cache or mask. Each forward pass brings a `Step` as a keyword argument, which
`transformers` hands down to every attention layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from transformers import AttentionInterface

from .step import Step
from .support import check_attention, refusal

_NAME = "infiniops"
_locks: "WeakValueDictionary[int, Lock]" = WeakValueDictionary()


@contextmanager
def our_attention(model: Any) -> Iterator[None]:
    """Route the model's attention here for a while, so that at other times it stays an ordinary model."""
    config = model.config.get_text_config(decoder=True)
    with _locks.setdefault(id(config), Lock()):
        usual, config._attn_implementation = config._attn_implementation, _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual


def own_forward(model: Any, tokens: Tensor, step: Step) -> Tensor:
    """The logits [B, vocabulary] that follow `tokens` [B, T]. Runs inside `our_attention`."""
    config, ids = model.config.get_text_config(decoder=True), step.positions.clone()  # A model may write to them.
    output = model(tokens, position_ids=ids, use_cache=False, logits_to_keep=1, infiniops_step=step)
    if step.calls < max(config.num_hidden_layers, len(step.layers)):
        raise refusal(model, "layers that bypass our attention")
    logits: Tensor = output.logits[:, -1]
    return logits


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and returns [B, T, H, D]."""
    step: Step | None = options.get("infiniops_step")
    if step is None:
        raise NotImplementedError(
            f"hf.generate: {type(module).__name__} was called without the model's keyword arguments; either the model "
            "does not pass them down, or another thread ran it during generate"
        )
    if step.seq_lens is None:
        check_attention(module, key, value, attention_mask, options, step.longest)
    keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
    layer = step.next_layer(
        keys,
        scale=options.get("scaling"),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    layer.cache.write(keys, values, step.slots)
    if step.seq_lens is None:
        return step.attend_to_prompt(layer, query, key, value), None
    return layer(query.transpose(1, 2), step.seq_lens, step.block_table), None


AttentionInterface.register(_NAME, _attend)
