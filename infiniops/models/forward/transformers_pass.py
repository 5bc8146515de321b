"""The forward pass that `transformers` defines for a model, with its attention modules calling our attention.

The model runs without a `transformers` cache or mask. Each pass brings its attention function as a keyword argument,
which `transformers` hands down to every attention module.
"""

from collections import Counter
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ...ops.attention_decode import LARGEST_HEAD_DIM
from ..shallow_copy import with_children
from ..sliding_window import window_of
from ..unsupported import Unsupported, decline_any
from .batch import Batch
from .layer_caches import LayerCaches

_IMPLEMENTATION = "infiniops"


class TransformersPass:
    """Runs a shallow copy of the model, which shares its weights and has configs that name our attention.

    The model itself is never changed, so other threads may run it meanwhile. `max_length` is the most tokens that a
    sequence may reach.
    """

    def __init__(self, model: Any, caches: LayerCaches, max_length: int) -> None:
        self._caches, self._max_length = caches, max_length
        self._configs: dict[int, PreTrainedConfig] = {}
        self._paths: dict[nn.Module, str] = {}
        """A module's path identifies its cache. Its `layer_idx` would not: layers that were duplicated share one."""
        self._model = self._copy_module(model, "model")

    def __call__(self, batch: Batch) -> Tensor:
        """The logits of each sequence's next token, [B, vocabulary]."""
        calls = Counter[str]()
        output = self._model(
            batch.by_sequence(batch.input_ids),
            position_ids=batch.by_sequence(batch.positions).clone(),  # A model may write to them.
            use_cache=False,
            logits_to_keep=1,
            return_dict=True,
            infiniops_attend=partial(self._attend, batch, calls),
        )
        layers = self._model.config.get_text_config(decoder=True).num_hidden_layers
        if calls.total() < max(layers, len(self._caches.layers)):
            raise Unsupported("layers that bypass the attention interface")
        logits: Tensor = output.logits[:, -1]
        return logits

    def _attend(
        self,
        batch: Batch,
        calls: Counter[str],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """The inputs are [B, heads, T, D], and the result is [B, T, H, D]."""
        if batch.is_prefill:
            _check_attention(module, query, key, value, mask, options, self._max_length)
        # Differential attention calls twice from one module with different values, so each of its calls has a cache.
        path = self._paths[module]
        calls[path] += 1
        keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
        layer = self._caches.attention_for(
            (path, calls[path]),
            keys,
            batch,
            window=options.get("sliding_window"),
            scale=options.get("scaling"),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        layer.cache.write(keys, values, batch.slots)
        if batch.is_prefill:
            return batch.prefill_attention(layer, query, key, value)
        attended: Tensor = layer(query.transpose(1, 2), batch.seq_lens, batch.block_table)
        return attended

    def _copy_module(self, module: nn.Module | None, path: str) -> Any:
        """A module that the model holds in two places is copied for each, so that each place has its own cache."""
        if module is None or not module._modules:
            return module
        children = {name: self._copy_module(child, f"{path}.{name}") for name, child in module._modules.items()}
        copied = with_children(module, children)
        if "config" in vars(module):
            copied.config = self._copy_config(module.config)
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
            "values of another size than the keys": key.shape != value.shape,
            f"heads wider than {LARGEST_HEAD_DIM}": key.shape[-1] > LARGEST_HEAD_DIM,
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
