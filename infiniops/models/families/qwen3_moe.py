"""Qwen3-MoE, which is Qwen3 with a sparse block in some or all of its layers."""

from typing import Any

from ..family import Family
from .mixture import SHARDING, MixturePass
from .qwen3 import Qwen3Pass


class Qwen3MoePass(MixturePass, Qwen3Pass):
    class_prefix = "Qwen3Moe"

    @staticmethod
    def normalizes(router: Any) -> bool:
        return bool(router.norm_topk_prob)


FAMILY = Family("qwen3_moe", fused_pass=Qwen3MoePass, sharding=SHARDING)
