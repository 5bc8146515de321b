"""Qwen2-MoE, whose sparse block adds a shared expert: a dense MLP that a sigmoid gate weights for each token."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..family import Family
from ..forward.block_input import BlockInput
from ..forward.fused_pass import Projections, is_linear
from .mixture import SHARDING, MixturePass


class Qwen2MoePass(MixturePass):
    class_prefix = "Qwen2Moe"

    @staticmethod
    def window_in_attention(attention: Any) -> int | None:
        """The module passes none, even where it has a `sliding_window`."""
        return None

    @classmethod
    def accepts_sparse(cls, block: Any) -> bool:
        shared, gate = block.shared_expert, block.shared_expert_gate
        return super().accepts_sparse(block) and cls.accepts_mlp(shared) and is_linear(gate)

    def mlp_projections(self, mlp: Any) -> list[Projections]:
        return super().mlp_projections(getattr(mlp, "shared_expert", mlp))

    def run_sparse(self, block: Any, x: BlockInput) -> Tensor:
        gate, shared = block.shared_expert_gate(x.normed), self.run_mlp(block.shared_expert, x)
        return super().run_sparse(block, x).addcmul(shared, gate.sigmoid())

    @staticmethod
    def normalizes(router: Any) -> bool:
        return bool(router.norm_topk_prob)


FAMILY = Family("qwen2_moe", fused_pass=Qwen2MoePass, sharding=replace(SHARDING, replicated=("shared_expert_gate",)))
