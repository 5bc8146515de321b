"""Tiny checkpoints of mixtures of experts, whose experts are packed with nothing of InfiniOps."""

import packers
import torch
from vllm_checkpoints import FORMATS, dtype_of

from infiniops import QuantizationConfig, hf, quantize_

_SIZES = {"hidden_size": 256, "head_dim": 128, "max_position_embeddings": 128, "num_experts_per_tok": 2}
_FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    # Two ranks cannot split these 7 blocks of MXFP4 evenly.
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 224, "sliding_window": 16, "head_dim": 64},
}
_ROUTERS = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
# Experts keep the global scales of gate and up apart, so theirs are random.
_NVFP4 = {name: packers.FORMATS[name] for name in ("ct-nvfp4", "modelopt-nvfp4")}


def float_mixture(family="qwen3_moe", **settings):
    model = packers.float_model(family, **_SIZES | _FAMILIES[family] | settings)
    model.config.architectures = [type(model).__name__]
    return model


def write_mixture(folder, format, family="qwen3_moe", **settings):
    """Write a mixture in one of `FORMATS`, or as "gpt-oss", and return the equivalent float model."""
    if format == "gpt-oss":
        return _write_gpt_oss(folder, **settings)
    (scheme, packer, quantization), model = FORMATS[format], float_mixture(family, **settings)
    # vLLM joins per-tensor fp8 projections with a CUDA kernel, so these stay in floating point.
    floats = [name for name, _ in model.named_modules() if name.endswith("_proj") and format == "fp8-tensor"]
    tensors = {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}

    def pack(name, weight, packer):
        parts, values = packer(*weight.shape)
        weight.copy_(values)
        tensors.pop(f"{name}.weight", None)
        tensors.update({f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()})

    for name, module in model.named_modules():
        if name.endswith("_proj") and name not in floats:
            pack(name, module.weight, packer)
        elif name.endswith(".experts"):
            for index, (gate_up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
                for part, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                    pack(f"{name}.{index}.{part}_proj", weight, _NVFP4.get(format, FORMATS[format])[1])
    model.config.dtype = dtype_of(scheme)
    key = "ignore" if "ignore" in quantization else "modules_to_not_convert"
    packers.write(folder, model, tensors, quantization | {key: _ROUTERS + floats})
    return model


def _write_gpt_oss(folder, **settings):
    model = float_mixture("gpt_oss", **settings).bfloat16().float()
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            experts, k, n = stack.shape
            parts, values = packers.mxfp4(experts * n, k)
            stack.copy_(values.view(experts, n, k).mT)
            tensors[f"{name}_blocks"] = parts["weight_packed"].view(experts, n, -1, 16)
            tensors[f"{name}_scales"] = parts["weight_scale"].view(experts, n, -1)
            del tensors[name]
    model.config.dtype = "bfloat16"
    packers.write(folder, model, tensors, packers.GPT_OSS)
    return model


def part_near_ties(folder, model, sequences, last):
    """Redraw the routers until rounding cannot change any choice of experts that these last tokens depend on."""
    for index, layer in enumerate(model.model.layers):
        tokens = slice(-last if layer is model.model.layers[-1] else 0, None)
        name = "router" if hasattr(layer.mlp, "router") else "gate"
        inputs = torch.cat([_input_of(layer.mlp, model, sequence)[tokens] for sequence in sequences])
        _redraw(folder, f"model.layers.{index}.mlp.{name}", getattr(layer.mlp, name), inputs)


def _input_of(block, model, sequence):
    inputs = []
    with block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0])):
        model(torch.tensor([sequence]))
    return inputs[0]


def _redraw(folder, path, router, inputs):
    drawn = {f"{path}.{name}": each for name, each in router.named_parameters()}
    for _ in range(100_000):
        for name, each in drawn.items():
            each.copy_((torch.randn_like(each) / (1 if name.endswith("bias") else 32)).bfloat16())
        scores = router(inputs)[0].sort(descending=True).values
        if (scores[:, 1] - scores[:, 2]).min() > 0.2 * scores.std():
            return packers.change_tensors(folder, lambda tensors: [tensors[name].copy_(drawn[name]) for name in drawn])
    raise AssertionError("every router had a near tie")


def write_saved_mixture(folder, scheme):
    """Write a mixture with `hf.save`, and return it. The scheme "gpt-oss" is that model in MXFP4."""
    model = float_mixture("gpt_oss" if scheme == "gpt-oss" else "qwen3_moe").bfloat16()
    config = QuantizationConfig("mxfp4", ignore=["lm_head", "self_attn"]) if scheme == "gpt-oss" else scheme
    hf.save(quantize_(model, config), folder)
    return model
