"""Qwen3, which is Llama with QK-norm: an RMS norm of each head's query and key, before the rotary embedding."""

from typing import Any

from ..family import Family
from .llama import SHARDING, LlamaPass


class Qwen3Pass(LlamaPass):
    class_prefix = "Qwen3"

    @classmethod
    def accepts_attention(cls, attention: Any) -> bool:
        return (
            super().accepts_attention(attention)
            and cls.is_stock("RMSNorm", attention.q_norm, attention.k_norm)
            and attention.q_norm.variance_epsilon == attention.k_norm.variance_epsilon
        )

    def qk_norm(self, attention: Any) -> dict[str, Any]:
        query, key = attention.q_norm, attention.k_norm
        return {"q_norm": query.weight, "k_norm": key.weight, "eps": query.variance_epsilon}


FAMILY = Family("qwen3", fused_pass=Qwen3Pass, sharding=SHARDING)
