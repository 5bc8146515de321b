"""The sparse block that the mixture-of-experts families share: `linear_route` and `moe`.

The routing stays on the device, so one recorded step serves whichever experts its tokens choose.
"""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ...nn import Experts
from ...nn.functional import linear_route
from ..forward.block_input import BlockInput
from ..forward.fused_pass import Projections
from . import llama


class MixturePass(llama.LlamaPass):
    """Llama's layer with a sparse block in place of the MLP. Any layer may keep a dense MLP, as Qwen's can."""

    block_role: ClassVar[str] = "SparseMoeBlock"
    router_name: ClassVar[str] = "gate"

    @classmethod
    def accepts_mlp(cls, mlp: Any) -> bool:
        return cls.accepts_sparse(mlp) if cls.is_stock(cls.block_role, mlp) else super().accepts_mlp(mlp)

    @classmethod
    def accepts_sparse(cls, block: Any) -> bool:
        """Whether `run_sparse` computes what this block does. It leaves out float experts, which may sync."""
        router = getattr(block, cls.router_name)
        return (
            cls.is_stock("TopKRouter", router)
            and 1 <= router.top_k <= len(router.weight)
            and isinstance(block.experts, Experts)
        )

    def mlp_projections(self, mlp: Any) -> list[Projections]:
        return [] if self.is_stock(self.block_role, mlp) else super().mlp_projections(mlp)

    def run_mlp(self, mlp: Any, x: BlockInput) -> Tensor:
        return self.run_sparse(mlp, x) if self.is_stock(self.block_role, mlp) else super().run_mlp(mlp, x)

    def run_sparse(self, block: Any, x: BlockInput) -> Tensor:
        router = getattr(block, self.router_name)
        bias, normalize = self.router_bias(router), self.normalizes(router)
        routing = linear_route(x.normed, router.weight, router.top_k, router_bias=bias, normalize=normalize)
        output: Tensor = block.experts(x.normed, *routing)
        return output

    @staticmethod
    def router_bias(router: Any) -> Tensor | None:
        return None

    @staticmethod
    def normalizes(router: Any) -> bool:
        """Whether the weights of a token's experts are divided by their sum."""
        return True


SHARDING = replace(llama.SHARDING, experts=("mlp.experts",))
