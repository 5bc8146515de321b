"""Llama, whose decoder layer the other families adapt. Its fused pass runs a layer in six operators."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from ...nn.join import GATE_AND_UP, QKV
from ...ops.kv_cache.attention import LARGEST_VALUE_DIM
from ..family import Family, ShardingPlan
from ..forward.batch import Batch
from ..forward.block_input import BlockInput
from ..forward.fused_pass import FusedPass, Projections, is_linear
from ..forward.layer_caches import LayerAttention
from ..sliding_window import window_of


class LlamaPass(FusedPass):
    class_prefix = "Llama"

    @classmethod
    def accepts_attention(cls, attention: Any) -> bool:
        return (
            cls.is_stock("Attention", attention)
            and all(map(is_linear, (*_children(attention, QKV), attention.o_proj)))
            and attention.is_causal
            and attention.head_dim <= LARGEST_VALUE_DIM
            and not (attention.training and attention.attention_dropout)
            and cls.window_in_attention(attention) == window_of(attention.config, attention.layer_idx)
        )

    @classmethod
    def accepts_mlp(cls, mlp: Any) -> bool:
        return (
            cls.is_stock("MLP", mlp)
            and type(mlp.act_fn) in (nn.SiLU, SiLUActivation)
            and all(map(is_linear, (*_children(mlp, GATE_AND_UP), mlp.down_proj)))
        )

    @staticmethod
    def window_in_attention(attention: Any) -> int | None:
        """The sliding window that the module passes to its attention function. The mask's window has to agree."""
        return getattr(attention, "sliding_window", None)

    def joinable_projections(self, layer: Any) -> list[Projections]:
        return [_children(layer.self_attn, QKV), *self.mlp_projections(layer.mlp)]

    def mlp_projections(self, mlp: Any) -> list[Projections]:
        return [_children(mlp, GATE_AND_UP)]

    def run_attention(self, attention: Any, x: BlockInput, cos: Tensor, sin: Tensor, batch: Batch) -> Tensor:
        projected = self.project(_children(attention, QKV), x)
        query, key, value = (each.view(len(cos), -1, attention.head_dim) for each in projected)
        if (layer := self.caches.layers.get(index := attention.layer_idx)) is None:
            cache, window = self.caches.allocate(key, attention.head_dim, batch), window_of(attention.config, index)
            layer = LayerAttention(cache, window, scale=attention.scaling, sinks=self.sinks(attention))
            self.caches.layers[index] = layer
        attended = layer.rotate_and_attend(query, key, value, cos, sin, batch, **self.qk_norm(attention))
        output: Tensor = attention.o_proj(attended.view(len(cos), -1))
        return output

    def qk_norm(self, attention: Any) -> dict[str, Any]:
        """The keywords of `rotate_and_cache` that normalize each head's query and key. Llama has no such norm."""
        return {}

    def sinks(self, attention: Any) -> Tensor | None:
        """Each head's attention sink. Llama has none."""
        return None

    def run_mlp(self, mlp: Any, x: BlockInput) -> Tensor:
        output: Tensor = mlp.down_proj(self.project_and_gate(_children(mlp, GATE_AND_UP), x))
        return output


def _children(module: Any, names: tuple[str, ...]) -> Projections:
    return tuple(module._modules[name] for name in names)


SHARDING = ShardingPlan(row_parallel=("o_proj", "down_proj"), kv_projections=("k_proj", "v_proj"))
FAMILY = Family("llama", fused_pass=LlamaPass, sharding=SHARDING)
