"""Which models the fused forward pass computes just as their own does, and no slower."""

from typing import Any

import torch
from torch import nn
from transformers.activations import SiLUActivation

from ..backend import CACHE_SCALES, EIGHT_BIT_CACHE, NO_OPTIONS
from ..device import describe_device
from ..generation.eligibility import window_of
from ..ops.attention_decode import LARGEST_HEAD_DIM
from ..runtime.discovery import load_backends
from ..runtime.dispatch import forced_backend

_FAMILIES = {"LlamaForCausalLM": "Llama", "MistralForCausalLM": "Mistral"}
_FAMILIES |= {"Qwen2ForCausalLM": "Qwen2", "Qwen3ForCausalLM": "Qwen3"}
_OPERATORS = {"add_rms_norm", "silu_mul", "rotate_and_cache"}


def fusable(model: Any, kv_cache: str | None) -> bool:
    """For a model that has no `foreign_code`."""
    family = _FAMILIES.get(type(model).__name__)
    if family is None or not _is_served(model.device, kv_cache):
        return False
    if getattr(config := model.config, "is_causal", True) is False:
        return False
    if not _is(family, "ForCausalLM", model) or not _is(family, "Model", body := model.model):
        return False
    return (
        type(body.embed_tokens) is nn.Embedding
        and _is(family, "RotaryEmbedding", body.rotary_emb)
        and _is(family, "RMSNorm", body.norm)
        and _is_linear(model.lm_head)
        and len(body.layers) == config.num_hidden_layers > 0
        and all(_is_plain_layer(family, layer, index) for index, layer in enumerate(body.layers))
    )


def _is_served(device: torch.device, kv_cache: str | None) -> bool:
    """By a backend's own kernels. The reference is no faster than the model itself, so it has to be asked for."""
    forced, options = forced_backend(), EIGHT_BIT_CACHE | CACHE_SCALES if kv_cache else NO_OPTIONS
    return any(
        registry.implementations.keys() >= _OPERATORS and options <= registry.options
        for name, registry in load_backends(describe_device(device)).items()
        if (name == forced if forced else name != "reference")
    )


def _is_plain_layer(family: str, layer: Any, index: int) -> bool:
    if not (_is(family, "DecoderLayer", layer) and _is(family, "Attention", layer.self_attn)):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    head_norms = [attention.q_norm, attention.k_norm] if family == "Qwen3" else []
    window = attention.config.sliding_window if family == "Mistral" else getattr(attention, "sliding_window", None)
    return (
        _is(family, "MLP", mlp)
        and type(mlp.act_fn) in (nn.SiLU, SiLUActivation)
        and _is(family, "RMSNorm", layer.input_layernorm, layer.post_attention_layernorm, *head_norms)
        and len({norm.variance_epsilon for norm in head_norms}) < 2
        and len(attention._modules.keys() & {"q_norm", "k_norm"}) == len(head_norms)
        and all(map(_is_linear, (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)))
        and all(map(_is_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))
        and attention.is_causal
        and attention.head_dim <= LARGEST_HEAD_DIM
        and not (attention.training and attention.attention_dropout)
        and attention.layer_idx == index
        and window == window_of(attention.config, index)
    )


def _is(family: str, role: str, *modules: Any) -> bool:
    """Of exactly the class that `transformers` has for the role, with the forward that it gave it."""
    home = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    kinds = {type(each) for each in modules}
    return all(
        (kind.__name__, kind.__module__, kind.forward.__module__) == (family + role, home, home) for kind in kinds
    )


def _is_linear(module: nn.Module) -> bool:
    """PyTorch's or one of ours, which treat each token alike. An adapter might not."""
    return type(module) is nn.Linear or type(module).__module__.startswith("infiniops.")
