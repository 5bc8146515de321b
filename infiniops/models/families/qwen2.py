"""Qwen2, which is Llama with biases on Q, K and V, and with a sliding window in some layers."""

from ..family import Family
from .llama import SHARDING, LlamaPass


class Qwen2Pass(LlamaPass):
    class_prefix = "Qwen2"


FAMILY = Family("qwen2", fused_pass=Qwen2Pass, sharding=SHARDING)
