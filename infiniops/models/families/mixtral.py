"""Mixtral, which is Mistral with a sparse block in every layer."""

from typing import Any

from ..family import Family
from .mistral import MistralPass
from .mixture import SHARDING, MixturePass


class MixtralPass(MixturePass, MistralPass):
    class_prefix = "Mixtral"

    @classmethod
    def accepts_sparse(cls, block: Any) -> bool:
        return super().accepts_sparse(block) and not (block.training and block.jitter_noise)


FAMILY = Family("mixtral", fused_pass=MixtralPass, sharding=SHARDING)
