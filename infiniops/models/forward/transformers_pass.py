"""A model's own forward pass, with its layers calling our attention.

The model runs without a `transformers` cache or mask. Each forward pass brings a `Step` as a keyword argument, which
`transformers` hands down to every attention layer.
"""

from copy import copy
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ...generation.eligibility import Unsupported, check_attention
from ..shallow_copy import with_children
from .batch import Step

_NAME = "infiniops"


def with_our_attention(model: Any) -> Any:
    """A copy that shares the model's weights and has configs of its own, which name our attention.

    The model itself is never changed, so other threads may run it meanwhile.
    """
    copies: dict[int, Any] = {}

    def routed(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            if id(value) not in copies:
                copies[id(value)] = copy(value)
                parts = {name: routed(getattr(value, name, None)) for name in value.sub_configs}
                vars(copies[id(value)]).update(parts, _attn_implementation_internal=_NAME)
            return copies[id(value)]
        if not isinstance(value, nn.Module) or not value._modules:
            return value
        twin = with_children(value, {name: routed(child) for name, child in value._modules.items()})
        if "config" in vars(value):
            twin.config = routed(value.config)
        return twin

    return routed(model)


def own_forward(model: Any, tokens: Tensor, step: Step) -> Tensor:
    """The logits [B, vocabulary] that follow `tokens` [B, T], from a model `with_our_attention`."""
    config, ids = model.config.get_text_config(decoder=True), step.positions.clone()  # A model may write to them.
    output = model(tokens, position_ids=ids, use_cache=False, logits_to_keep=1, return_dict=True, infiniops_step=step)
    if step.calls < max(config.num_hidden_layers, len(step.layers)):
        raise Unsupported("layers that bypass the attention interface")
    logits: Tensor = output.logits[:, -1]
    return logits


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, T, D] and returns [B, T, H, D]."""
    step: Step | None = options.get("infiniops_step")
    if step is None:
        raise Unsupported("layers that do not pass keyword arguments down")
    if step.seq_lens is None:
        check_attention(module, query, key, value, attention_mask, options, step.longest)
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
