"""Our forward pass for a pre-norm decoder with rotary embeddings, which each family completes with its own layers.

Kernel launches are most of the cost of a decoding step in `transformers`. This pass fuses each residual addition with
the next norm and GEMM, and the rotary embedding with the cache write and attention. Projections of the same input are
one GEMM.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ...backend import CACHE_SCALES, EIGHT_BIT_CACHE, NO_OPTIONS
from ...device import describe_device
from ...nn.functional import silu_mul
from ...nn.join import find_joined, shared_tensors, take_the_same_input
from ...runtime.discovery import load_backends
from ...runtime.dispatch import forced_backend
from .batch import Batch, chunk_tokens
from .block_input import BlockInput
from .layer_caches import LayerCaches

Projections = tuple[nn.Module, ...]
"""Linear layers that take the same input."""
_FUSED_OPERATORS = {"add_rms_norm", "silu_mul", "rotate_and_cache"}


class FusedPass(ABC):
    """The embedding, the residual stream and the LM head. A family's subclass gives the attention and MLP blocks.

    It holds none of the model's weights, so it never keeps them from being freed. Every activation has a row for each
    token. Heads are counted from the projections' results, so the layers may be shards.
    """

    class_prefix: ClassVar[str]
    """How the names of the family's classes begin in `transformers`, such as "Llama"."""

    def __init__(self, model: Any, caches: LayerCaches) -> None:
        self.caches = caches
        self._joined: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        for group in self._all_projections(model):
            if (joined := find_joined(group)) is not None:
                self._joined[id(group[0])] = joined
        self._joins_share_tensors = any(map(shared_tensors, self._joined.values()))
        head_dim = model.model.layers[0].self_attn.head_dim
        self._cos_sin = model.model.embed_tokens.weight.new_zeros(0, 2, head_dim)
        """The rotary embedding's cosines and sines, by position."""

    @classmethod
    def accepts(cls, model: Any) -> bool:
        """Whether this pass computes what the model's own does. The caller has ruled out hooks and patched code."""
        if not (cls.is_stock("ForCausalLM", model) and cls.is_stock("Model", body := model.model)):
            return False
        return (
            getattr(model.config, "is_causal", True) is not False
            and type(body.embed_tokens) is nn.Embedding
            and cls.is_stock("RotaryEmbedding", body.rotary_emb)
            and cls.is_stock("RMSNorm", body.norm)
            and is_linear(model.lm_head)
            and len(body.layers) == model.config.num_hidden_layers > 0
            and all(
                cls.is_stock("DecoderLayer", layer)
                and cls.is_stock("RMSNorm", layer.input_layernorm, layer.post_attention_layernorm)
                and cls.accepts_attention(layer.self_attn)
                and layer.self_attn.layer_idx == index  # The index identifies the layer's cache and its window.
                and cls.accepts_mlp(layer.mlp)
                for index, layer in enumerate(body.layers)
            )
        )

    @classmethod
    def is_stock(cls, role: str, *modules: nn.Module) -> bool:
        """Whether each module runs the `forward` that `transformers` defines for this role, such as "MLP"."""
        wanted = f"{cls.class_prefix}{role}.forward"
        return all(getattr(type(each).forward, "__qualname__", None) == wanted for each in modules)

    @classmethod
    @abstractmethod
    def accepts_attention(cls, attention: Any) -> bool:
        """Whether `run_attention` computes what this module does."""

    @classmethod
    @abstractmethod
    def accepts_mlp(cls, mlp: Any) -> bool:
        """Whether `run_mlp` computes what this module does."""

    @abstractmethod
    def joinable_projections(self, layer: Any) -> list[Projections]:
        """The groups of a decoder layer that are passed to `project` or `project_and_gate`."""

    @abstractmethod
    def run_attention(self, attention: Any, x: BlockInput, cos: Tensor, sin: Tensor, batch: Batch) -> Tensor:
        """The attention block, from [tokens, hidden] to [tokens, hidden]."""

    @abstractmethod
    def run_mlp(self, mlp: Any, x: BlockInput) -> Tensor:
        """The MLP block, from [tokens, hidden] to [tokens, hidden]."""

    def joins_are_valid(self, model: Any) -> bool:
        """Loading a state dict in place can invalidate a join without moving a tensor or changing a setting."""
        groups = self._all_projections(model) if self._joins_share_tensors else []
        return all(take_the_same_input(group) for group in groups if id(group[0]) in self._joined)

    def prepare(self, model: Any, capacity: int, max_length: int) -> None:
        """Fill the rotary table. Call this when the caches grow, and for each text, whose length it may depend on."""
        if len(self._cos_sin) != capacity:
            self._cos_sin = self._cos_sin.new_zeros(capacity, *self._cos_sin.shape[1:])
        device, length = self._cos_sin.device, min(capacity, max_length)
        for start in range(0, length, size := chunk_tokens(device)):
            positions = torch.arange(start, min(start + size, length), device=device)
            self._cos_sin[start : start + len(positions)] = self.rotary_table(model.model.rotary_emb, positions)

    def rotary_table(self, rotary: Any, positions: Tensor) -> Tensor:
        """The cosines and sines of these positions, [positions, 2, D]."""
        return torch.stack(rotary(self._cos_sin, positions[None]), dim=2)[0]

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        """The logits of the tokens that need them, [count, vocabulary]. If none does, the result has no rows."""
        body, needed = model.model, batch.logit_indices
        # For up to 16 rows on a GPU, indexing is several times as fast as `index_select` or an embedding.
        cos, sin = self._cos_sin[batch.positions].unbind(dim=1)
        embedding, ids = body.embed_tokens, batch.input_ids
        indexes = ids.is_cuda and needed is None and embedding.max_norm is None
        residual: Tensor = embedding.weight[ids] if indexes else embedding(ids)
        update = None
        for count, layer in enumerate(body.layers, start=1):
            x = BlockInput(layer.input_layernorm, residual, update)
            update, residual = self.run_attention(layer.self_attn, x, cos, sin, batch), x.total
            if needed is not None and count == len(body.layers):  # No key depends on the rest of the last layer.
                if not len(needed):
                    return residual.new_empty(0)
                residual, update = residual.index_select(0, needed), update.index_select(0, needed)
            x = BlockInput(layer.post_attention_layernorm, residual, update)
            update, residual = self.run_mlp(layer.mlp, x), x.total
        return BlockInput(body.norm, residual, update).through(model.lm_head)

    def project(self, layers: Sequence[Any], x: BlockInput) -> Sequence[Tensor]:
        """Each layer's result, from one GEMM if their weights are joined."""
        if (joined := self._joined.get(id(layers[0]))) is None:
            return [layer(x.normed) for layer in layers]
        return x.through(joined).split_with_sizes([layer.out_features for layer in layers], dim=1)

    def project_and_gate(self, gate_and_up: Sequence[Any], x: BlockInput) -> Tensor:
        """The `silu_mul` of the two layers' results."""
        if (joined := self._joined.get(id(gate_and_up[0]))) is None:
            return silu_mul(*self.project(gate_and_up, x))
        return x.through(joined, gated=True)

    def _all_projections(self, model: Any) -> list[Projections]:
        return [group for layer in model.model.layers for group in self.joinable_projections(layer)]


def has_fused_kernels(device: torch.device, kv_cache: str | None) -> bool:
    """Whether a backend has the fused operators. The reference counts only when forced, since it is no faster."""
    forced, options = forced_backend(), EIGHT_BIT_CACHE | CACHE_SCALES if kv_cache else NO_OPTIONS
    return any(
        registry.implementations.keys() >= _FUSED_OPERATORS and options <= registry.options_of("rotate_and_cache")
        for name, registry in load_backends(describe_device(device)).items()
        if (name == forced if forced else name != "reference")
    )


def is_linear(module: nn.Module) -> bool:
    """Whether a module is PyTorch's linear layer or one of ours, which are known to be safe in a CUDA graph."""
    return type(module) is nn.Linear or type(module).__module__.startswith("infiniops.")
