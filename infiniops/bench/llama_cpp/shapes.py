"""The sizes of the models that are compared. Each is a Llama whose head is tied to its embedding."""

from typing import NamedTuple

CONTEXT = 8192


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int


SHAPES = {
    "SmolLM2-135M": Shape(30, 576, 1536, 9, 3, 49152),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 32, 8, 128256),
}
