"""gpt-oss, which has attention sinks, a sliding window in every other layer, and a bias on each projection.

Its router takes the softmax of the chosen logits alone, which equals the whole softmax divided by the chosen sum.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..family import Family
from .mixture import SHARDING, MixturePass


class GptOssPass(MixturePass):
    class_prefix, block_role, router_name = "GptOss", "MLP", "router"

    def rotary_table(self, rotary: Any, positions: Tensor) -> Tensor:
        """The module gives each frequency once, for both halves of a head."""
        return super().rotary_table(rotary, positions).repeat(1, 1, 2)

    def sinks(self, attention: Any) -> Tensor | None:
        sinks: Tensor = attention.sinks
        return sinks

    @staticmethod
    def router_bias(router: Any) -> Tensor | None:
        bias: Tensor = router.bias
        return bias


FAMILY = Family("gpt_oss", fused_pass=GptOssPass, sharding=replace(SHARDING, by_head=("sinks",)))
