"""Tiny random mixtures of experts."""

from copy import deepcopy

import torch
import transformers
from tiny_models import SIZES

from infiniops.nn import Experts, QuantizedLinear

IDS = torch.tensor([[5, 17, 80, 3, 44, 9, 61, 2, 30, 71, 12, 55]])
_SMALL = {"intermediate_size": 96, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
_SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
_SMALL |= {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_SMALL |= {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
_SMALL |= {"qk_rope_head_dim": 16, "head_dim": 16, "intermediate_size_mlp": 96}


def mixture(model_type="qwen3_moe", **settings):
    usual = vars(transformers.AutoConfig.for_model(model_type))
    small = {name: value for name, value in _SMALL.items() if name in usual}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | small | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "gate.weight")):
            parameter.normal_(std=0.3)
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def with_weights_of(model, quantized):
    """A copy of the float `model` that holds the quantized one's values."""
    model = deepcopy(model)
    for name, layer in quantized.named_modules():
        if isinstance(layer, QuantizedLinear):
            model.get_submodule(name).weight.copy_(layer.dequantize())
        elif isinstance(layer, Experts):
            floats, (gate_up, down) = model.get_submodule(name), layer.dequantize()
            if not floats.is_concatenated:
                gate_up = torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)
            floats.gate_up_proj.copy_(gate_up.mT if floats.is_transposed else gate_up)
            floats.down_proj.copy_(down.mT if floats.is_transposed else down)
    return model
