"""The forward pass that `transformers` defines for a model, with its attention modules calling our attention.

The model runs without a `transformers` cache or mask. Each pass brings its attention function as a keyword argument,
which `transformers` hands down to every attention module. A chunk of a prefill goes in as one packed sequence, which is
right because only attention mixes tokens.
"""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ...nn import PagedKVCache
from ...ops.kv_cache.attention import LARGEST_HEAD_DIM, LARGEST_VALUE_DIM
from ..shallow_copy import with_children
from ..sliding_window import window_of
from ..unsupported import Unsupported, decline_any
from .batch import Batch
from .latent_attention import Absorption, is_latent, keep_latent
from .layer_caches import LayerAttention, LayerCaches

_IMPLEMENTATION = "infiniops"


@dataclass
class _Progress:
    """What the attention modules have done so far in one pass."""

    calls: Counter[str] = field(default_factory=Counter)
    written: list[tuple[ref[Tensor], ref[Tensor], PagedKVCache]] = field(default_factory=list)
    """The keys and values that went to each cache. The references are weak, so that each layer's are freed in turn."""

    def cache_with(self, key: Tensor, value: Tensor) -> PagedKVCache | None:
        """The cache that an earlier layer has written these very tensors to. Gemma 4's last layers attend to those."""
        return next((cache for keys, values, cache in self.written if keys() is key and values() is value), None)


class TransformersPass:
    """Runs a shallow copy of the model, which shares its weights and has configs that name our attention.

    The model itself is never changed, so other threads may run it meanwhile. `max_length` is the most tokens that a
    sequence may reach, and `absorptions` gives an `Absorption` for the path of any module with latent attention.
    """

    def __init__(self, model: Any, caches: LayerCaches, absorptions: Mapping[str, Absorption], max_length: int) -> None:
        self._caches, self._absorptions, self._max_length, self._dtype = caches, absorptions, max_length, model.dtype
        self._configs: dict[int, PreTrainedConfig] = {}
        self._paths: dict[nn.Module, str] = {}
        """A module's path identifies its cache. Its `layer_idx` would not: layers that were duplicated share one."""
        self._model = self._copy_module(model, "model")

    def __call__(self, batch: Batch) -> Tensor:
        """The logits of the tokens that need them, [count, vocabulary]."""
        progress, needed = _Progress(), batch.logit_indices
        shape = (-1, 1) if needed is None else (1, -1)
        # Asked for the last token alone, a model may skip layers for the others. It cannot be asked for no token.
        last_alone = needed is None or not len(needed) or len(batch.seq_lens) == 1
        output = self._model(
            batch.input_ids.view(shape),
            position_ids=batch.positions.view(shape).clone(),  # A model may write to them.
            use_cache=False,
            logits_to_keep=1 if last_alone else needed,
            return_dict=True,
            infiniops_attend=partial(self._attend, batch, progress),
        )
        layers = self._model.config.get_text_config(decoder=True).num_hidden_layers
        if progress.calls.total() < max(layers, len(self._caches.layers)):
            raise Unsupported("layers that bypass the attention interface")
        logits: Tensor = output.logits[:, -1] if needed is None else output.logits[0, : len(needed)]
        return logits

    def _attend(
        self,
        batch: Batch,
        progress: _Progress,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """The inputs are [B, heads, T, D], and the result is [B, T, H, Dv]."""
        path, latent, shared = self._paths[module], is_latent(module), progress.cache_with(key, value)
        queries, keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
        if batch.query_starts is not None:
            _check_attention(module, query, key, value, mask, options, self._max_length)
        # Differential attention calls twice from one module with different values, so each of its calls has a cache.
        progress.calls[path] += 1
        if (layer := self._caches.layers.get(owner := (path, progress.calls[path]))) is None:
            cache = shared or self._caches.allocate(keys, values.shape[2], batch, latent=latent)
            settings = {"scale": options.get("scaling"), "softcap": options.get("softcap")}
            layer = LayerAttention(cache, options.get("sliding_window"), sinks=options.get("s_aux"), **settings)
            self._caches.layers[owner] = layer
        if shared is None:
            layer.cache.write(keys, None if latent else values, batch.slots)
            progress.written.append((ref(key), ref(value), layer.cache))
        if batch.query_starts is not None and (skipped := len(keys) - len(queries)):  # Only the last have queries.
            batch = replace(batch, query_starts=(batch.query_starts - skipped).clamp(min=0))
        attend = partial(layer, batch=batch)
        attended = self._absorptions[path].attend(module, queries, attend) if latent else attend(queries)
        return torch.unflatten(attended, 0, (len(query), -1))

    def _copy_module(self, module: nn.Module | None, path: str) -> Any:
        """A module that the model holds in two places is copied for each, so that each place has its own cache."""
        if module is None or not module._modules:
            return module
        children = {name: self._copy_module(child, f"{path}.{name}") for name, child in module._modules.items()}
        copied = with_children(module, children)
        if "config" in vars(module):
            copied.config = self._copy_config(module.config)
        if is_latent(module):
            # The latent and the rotary key share one scale, and differ in size by more than int8 can hold.
            decline_any({"latent attention with an int8 cache": self._caches.kv_cache == "int8"})
            self._absorptions[path].follow(module, self._dtype)
            copied.expand_kv = keep_latent
        self._paths[copied] = path
        return copied

    def _copy_config(self, config: Any) -> Any:
        if not isinstance(config, PreTrainedConfig):
            return config
        if id(config) not in self._configs:
            copied = self._configs[id(config)] = copy(config)
            parts = {name: self._copy_config(getattr(config, name, None)) for name in config.sub_configs}
            vars(copied).update(parts, _attn_implementation_internal=_IMPLEMENTATION)
        return self._configs[id(config)]


def _check_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any], length: int
) -> None:
    """Raise `Unsupported` if a module asks for attention that we cannot compute for texts up to this length."""
    # A model may have its window only in the mask that it does not build for us, or pass one that its mask lacks.
    masked = window_of(module.config, getattr(module, "layer_idx", None)) if hasattr(module, "config") else None
    windows = {min(window or length, length) for window in (masked, options.get("sliding_window"))}
    decline_any(
        {
            "a mask of the model's own": mask is not None,
            f"keys wider than {LARGEST_HEAD_DIM}": key.shape[-1] > LARGEST_HEAD_DIM,
            f"values wider than {LARGEST_VALUE_DIM}": value.shape[-1] > LARGEST_VALUE_DIM,
            "queries, keys and values of different dtypes": not query.dtype == key.dtype == value.dtype,
            "attention that is not causal": False in (options.get("is_causal"), getattr(module, "is_causal", None)),
            "a sliding window that only the mask applies, or only the attention": len(windows) > 1,
            "a position bias": options.get("position_bias") is not None,
            "dropout, as the model is in training mode": options.get("dropout"),
        }
    )


def _attention_interface(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (attend := options.get("infiniops_attend")) is None:
        raise Unsupported("layers that do not pass keyword arguments down")
    return attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(_IMPLEMENTATION, _attention_interface)
