"""Mistral, which is Llama with one sliding window for all of its layers."""

from typing import Any

from ..family import Family
from .llama import SHARDING, LlamaPass


class MistralPass(LlamaPass):
    class_prefix = "Mistral"

    @staticmethod
    def window_in_attention(attention: Any) -> int | None:
        window: int | None = attention.config.sliding_window
        return window


FAMILY = Family("mistral", fused_pass=MistralPass, sharding=SHARDING)
