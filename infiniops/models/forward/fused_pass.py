"""The forward pass of a Llama-like model in nine operators a layer, as launches are most of what its own one costs."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ...generation.eligibility import window_of
from ...nn.functional import add_rms_norm, rotate_and_cache, silu_mul
from ...nn.join import GATE_AND_UP, QKV, find_joined, take_the_same_input
from .batch import Step


class FusedForward:
    """For a model that is `fusable`. It holds none of the model's weights, so they are freed as if it were not here.

    Tokens are the rows of every tensor, and heads are counted from the layers' results, so the layers may be shards.
    """

    def __init__(self, model: Any) -> None:
        self._joined: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        for group in _groups(model):
            if (joined := find_joined(group)) is not None:
                self._joined[id(group[0])] = joined
        head_dim = model.model.layers[0].self_attn.head_dim
        self._turns = model.model.embed_tokens.weight.new_zeros(0, 2, head_dim)
        """The rotary embedding's cosines and sines, by position."""

    def still_fits(self, model: Any) -> bool:
        """For the one change that leaves every tensor and setting of the model where it was."""
        return all(take_the_same_input(group) for group in _groups(model) if id(group[0]) in self._joined)

    def prepare(self, model: Any, capacity: int, longest: int) -> None:
        """Before each text, since some rotary embeddings depend on its length, and whenever the caches have grown."""
        if len(self._turns) != capacity:
            self._turns = self._turns.new_zeros(capacity, *self._turns.shape[1:])
        positions = torch.arange(min(capacity, longest), device=self._turns.device)
        self._turns[: len(positions)] = torch.stack(model.model.rotary_emb(self._turns, positions[None]), dim=2)[0]

    def __call__(self, model: Any, tokens: Tensor, step: Step) -> Tensor:
        """The logits [B, vocabulary] that follow `tokens` [B, T]."""
        body, (batch, length) = model.model, tokens.shape
        cos, sin = self._turns.index_select(0, step.positions.flatten()).unbind(dim=1)
        residual, update = body.embed_tokens(tokens.flatten()), None
        for layer in body.layers:
            x, residual = _add_and_norm(layer.input_layernorm, residual, update)
            update = layer.self_attn.o_proj(self._attend(layer.self_attn, x, cos, sin, step).view(len(x), -1))
            x, residual = _add_and_norm(layer.post_attention_layernorm, residual, update)
            update = layer.mlp.down_proj(silu_mul(*self._project(_gate_and_up(layer.mlp), x)))
        last = (each.view(batch, length, -1)[:, -1] for each in (residual, update) if each is not None)
        logits: Tensor = model.lm_head(_add_and_norm(body.norm, *last)[0])
        return logits

    def _project(self, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
        if (joined := self._joined.get(id(layers[0]))) is None:
            return [layer(x) for layer in layers]
        parts: Sequence[Tensor] = joined(x).split_with_sizes([layer.out_features for layer in layers], dim=1)
        return parts

    def _attend(self, module: Any, x: Tensor, cos: Tensor, sin: Tensor, step: Step) -> Tensor:
        query, key, value = (each.view(len(x), -1, module.head_dim) for each in self._project(_qkv(module), x))
        layer = step.next_layer(key, scale=module.scaling, window=window_of(module.config, module.layer_idx))
        cache, options = layer.cache, _head_norms(module)
        if step.seq_lens is not None:
            options |= {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
            query = rotate_and_cache(query, key, value, cos, sin, cache.keys, cache.values, step.slots, **options)
            attended: Tensor = layer(query, step.seq_lens, step.block_table)
            return attended
        # A prompt attends to its keys in order and unquantized, so they go to pages of their own first, one a token.
        keys, values = key.new_empty(2, len(x), 1, *key.shape[1:]).unbind()
        query = rotate_and_cache(query, key, value, cos, sin, keys, values, step.in_order, **options)
        cache.write(keys[:, 0], value, step.slots)
        heads = (
            each.view(*step.positions.shape, -1, module.head_dim).transpose(1, 2) for each in (query, keys, values)
        )
        return step.attend_to_prompt(layer, *heads)


def _add_and_norm(norm: Any, residual: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    return add_rms_norm(residual, update, norm.weight, eps=norm.variance_epsilon)


def _head_norms(attention: Any) -> dict[str, Any]:
    if "q_norm" not in attention._modules:
        return {}
    query, key = attention.q_norm, attention.k_norm
    return {"q_norm": query.weight, "k_norm": key.weight, "eps": query.variance_epsilon}


def _qkv(attention: Any) -> tuple[nn.Module, ...]:
    return tuple(attention._modules[name] for name in QKV)


def _gate_and_up(mlp: Any) -> tuple[nn.Module, ...]:
    return tuple(mlp._modules[name] for name in GATE_AND_UP)


def _groups(model: Any) -> list[tuple[nn.Module, ...]]:
    return [group for layer in model.model.layers for group in (_qkv(layer.self_attn), _gate_and_up(layer.mlp))]
