"""Our side: a quantized `transformers` model with random weights, timed through `hf.generate`."""

import time
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ... import hf
from ...config import QuantizationConfig
from ...nn import join_projections_
from ...quantization.convert import quantize_
from .shapes import CONTEXT, Shape


def build_model(shape: Shape, scheme: str) -> Any:
    """The head is `w8a8`, since llama.cpp quantizes its own. One layer is quantized, and the others are its copies."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=1,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device("cpu"):
        model: Any = LlamaForCausalLM(config).eval().requires_grad_(False)
    quantize_(model, QuantizationConfig(scheme, ignore=[], overrides={"lm_head": QuantizationConfig("w8a8")}))
    layers, model.config.num_hidden_layers = model.model.layers, shape.layers
    for index in range(1, shape.layers):
        layers.append(deepcopy(layers[0], {id(model.config): model.config}))
        layers[index].self_attn.layer_idx = index
    join_projections_(model)
    return model


def rate(model: Any, prompt: int, new: int) -> float:
    """Tokens a second, for the whole call on a `prompt`, or between the first and the last of `new` + 1 tokens."""
    clock, start = _Clock(), time.perf_counter()
    hf.generate(model, torch.randint(model.config.vocab_size, (1, prompt or 1), device="cpu"), new + 1, streamer=clock)
    return new / (clock.times[-1] - clock.times[1]) if new else prompt / (time.perf_counter() - start)


class _Clock:
    """A streamer that notes when it gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass
