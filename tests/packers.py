"""Checkpoints in other libraries' formats, packed from the formats' descriptions with nothing of InfiniOps.

A packer takes N and K, draws codes and scales, and returns the stored tensors and the float32 weight that they encode.
"""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FP8
from transformers.pytorch_utils import Conv1D

IDS = torch.tensor([[5, 17, 80, 3, 44, 9, 61, 2]])
DOWN = "model.layers.0.mlp.down_proj"


def float_model(model_type="llama", **settings):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "tie_word_embeddings": False}
    if model_type not in ("gpt2", "opt", "falcon"):
        sizes |= {"intermediate_size": 320, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    return model


def packed(packer, model_type="llama", head=False, **settings):
    """Return a float model that has the packed weights, and the checkpoint's tensors."""
    model = float_model(model_type, **settings)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D) and (head or layer is not model.get_output_embeddings()):
            transposed = isinstance(layer, Conv1D)
            parts, weight = packer(*(layer.weight.T if transposed else layer.weight).shape)
            layer.weight = torch.nn.Parameter(weight.T if transposed else weight, requires_grad=False)
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    return model, tensors


def write(folder, model, tensors, settings):
    folder.mkdir(exist_ok=True)
    keys = json.loads(model.config.to_json_string()) | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(keys, indent=1))
    save_file(tensors, folder / "model.safetensors")
    return folder


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def pack_int32(codes, order=range(8)):
    """Pack 4-bit codes into int32 along the last dimension. Nibble i holds element `order[i]` of its eight."""
    return signed(sum(codes[..., element::8].long() << 4 * nibble for nibble, element in enumerate(order)))


def signed(values):
    return ((values + 2**31) % 2**32 - 2**31).int()


def scales(*shape, size):
    return size * (0.5 + torch.rand(shape))


def four_bit(n, k, group_size, symmetric=False, act_order=False):
    g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // (k if group_size == -1 else group_size)
    codes, scale = torch.randint(16, (n, k)), scales(n, int(g_idx.max()) + 1, size=0.005).half()
    zeros = torch.full(scale.shape, 8) if symmetric else torch.randint(16, scale.shape)
    return codes, scale, zeros, g_idx.int(), (codes - zeros[:, g_idx]) * scale.float()[:, g_idx]


def awq(n, k, group_size=64, symmetric=False):
    codes, scale, zeros, _, weight = four_bit(n, k, group_size, symmetric)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": pack_int32(codes.T, order), "qzeros": pack_int32(zeros.T, order), "scales": scale.T}, weight


def gptq(n, k, group_size=128, v2=False, with_g_idx=True, **form):
    codes, scale, zeros, g_idx, weight = four_bit(n, k, group_size, **form)
    qzeros = signed(pack_int32(zeros.T).long() - (0 if v2 else 0x11111111))
    parts = {"qweight": pack_int32(codes).T, "qzeros": qzeros, "scales": scale.T}
    return parts | ({"g_idx": g_idx} if with_g_idx else {}), weight


def compressed_int4(n, k, group_size=64, symmetric=False, act_order=False, unpacked=()):
    codes, scale, zeros, g_idx, weight = four_bit(n, k, group_size, symmetric, act_order)
    parts = {"weight_packed": pack_int32(codes), "weight_shape": torch.tensor([n, k])}
    parts = {"weight": (codes - 8).to(torch.int8)} if "codes" in unpacked else parts
    if not symmetric:
        parts["weight_zero_point"] = (zeros - 8).to(torch.int8) if "zeros" in unpacked else pack_int32(zeros.T).T
    return parts | {"weight_scale": scale} | ({"weight_g_idx": g_idx} if act_order else {}), weight


def eight_bit(n, k, dtype=FP8, strategy="channel", name="weight_scale", **more):
    codes = torch.randint(-128, 128, (n, k)).to(dtype)
    shape = {"scalar": (), "tensor": (1,), "channel": (n, 1), "block": (-(-n // 128), -(-k // 128))}[strategy]
    scale = each = scales(*shape, size=0.0003).bfloat16()
    if strategy == "block":
        each = scale[torch.arange(n) // 128][:, torch.arange(k) // 128]
    more = {part: tensor.clone() for part, tensor in more.items()}
    return {"weight": codes, name: scale} | more, codes.float() * each.float()


def power_of_two_blocks(n, k):
    codes, exponents = torch.randint(-128, 128, (n, k)).to(FP8), torch.randint(114, 117, (-(-n // 128), -(-k // 128)))
    each = 2.0 ** (exponents[torch.arange(n) // 128][:, torch.arange(k) // 128] - 127)
    return {"weight": codes, "scale": exponents.byte()}, codes.float() * each


def inverse_fp8(n, k, strategy="channel"):
    """The weight is the code divided by the scale. Powers of two divide exactly."""
    shape = {"scalar": (), "channel": (n,), "block": (-(-n // 128), -(-k // 128))}[strategy]
    codes, divisor = torch.randint(-128, 128, (n, k)).to(FP8), 2.0 ** torch.randint(11, 14, shape)
    each = divisor[torch.arange(n) // 128][:, torch.arange(k) // 128] if strategy == "block" else divisor.view(-1, 1)
    return {"weight": codes, "weight_scale_inv": divisor}, codes.float() / each


def compressed(layout, weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    keys = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return keys | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": False}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
FLOAT8 = INT8 | {"type": "float"}
TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}
NATIVE_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQMODEL_FP8 = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "format": "float8_e4m3fn"}
GPTQMODEL_FP8 |= {"weight_scale_semantics": "inverse", "weight_scale_method": "row", "weight_block_size": None}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
MODELOPT |= {"config_groups": {"group_0": {"targets": ["Linear"], "input_activations": {"dynamic": False}}}}
INPUT_SCALE, INPUT_ZERO_POINT = torch.tensor([0.03125]), torch.tensor([-20], dtype=torch.int8)
int8 = partial(eight_bit, dtype=torch.int8)

FORMATS = {  # Each row has the scheme that the format loads as, its packer and its settings.
    "awq": ("w4a16", awq, AWQ),
    "awq-rows": ("w4a16", partial(awq, group_size=-1), AWQ | {"group_size": -1}),
    "awq-symmetric": ("w4a16", partial(awq, symmetric=True), AWQ | {"zero_point": False, "sym": True}),
    "gptq": ("w4a16", gptq, GPTQ),
    "gptq-v2": ("w4a16", partial(gptq, v2=True), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq-old": ("w4a16", partial(gptq, symmetric=True, with_g_idx=False), {"quant_method": "gptq", "wbits": 4}),
    "gptq-rows": ("w4a16", partial(gptq, group_size=-1), GPTQ | {"group_size": -1, "desc_act": True}),
    "gptq-act-order": ("w4a16", partial(gptq, act_order=True), GPTQ | {"desc_act": True}),
    "ct-int4": ("w4a16", compressed_int4, compressed("pack-quantized", INT4)),
    "ct-int4-rows": (
        "w4a16",
        partial(compressed_int4, group_size=-1, symmetric=True),
        compressed("pack-quantized", {"num_bits": 4, "group_size": -1}),
    ),
    "ct-int4-early": ("w4a16", partial(compressed_int4, unpacked=["zeros"]), compressed("pack-quantized", INT4)),
    "ct-int4-act-order": (
        "w4a16",
        partial(compressed_int4, act_order=True),
        compressed("pack-quantized", INT4 | {"actorder": "group"}),
    ),
    "ct-w4a8": (
        "w4a8",
        partial(compressed_int4, symmetric=True, unpacked=["codes"]),
        compressed("int-quantized", INT4 | {"symmetric": True}, INT8 | TOKEN),
    ),
    "ct-int8": ("w8a8", int8, compressed("int-quantized", INT8, INT8 | TOKEN)),
    "ct-int8-asymmetric": ("w8a8", int8, compressed("int-quantized", INT8, INT8 | TOKEN | {"symmetric": False})),
    "ct-int8-static": (
        "w8a8",
        partial(int8, input_scale=INPUT_SCALE),
        compressed("int-quantized", INT8, INT8 | STATIC),
    ),
    "ct-int8-static-asymmetric": (
        "w8a8",
        partial(int8, input_scale=INPUT_SCALE, input_zero_point=INPUT_ZERO_POINT),
        compressed("int-quantized", INT8, INT8 | STATIC | {"symmetric": False}),
    ),
    "ct-fp8": ("fp8", eight_bit, compressed("float-quantized", FLOAT8, FLOAT8 | TOKEN)),
    "ct-fp8-static": (
        "fp8",
        partial(eight_bit, strategy="tensor", input_scale=INPUT_SCALE),
        compressed("naive-quantized", FLOAT8 | STATIC, FLOAT8 | STATIC),
    ),
    "ct-fp8-block": (
        "fp8_block",
        partial(eight_bit, strategy="block"),
        compressed("float-quantized", FLOAT8 | BLOCKS, FLOAT8 | TOKEN | {"strategy": "group", "group_size": 128}),
    ),
    "fp8-block": ("fp8_block", partial(eight_bit, strategy="block", name="weight_scale_inv"), NATIVE_FP8),
    "fp8-ue8m0": ("fp8_block", power_of_two_blocks, NATIVE_FP8 | {"scale_fmt": "ue8m0"}),
    "fp8-tensor": ("fp8", partial(eight_bit, strategy="scalar"), {"quant_method": "fp8"}),
    "fp8-static": (
        "fp8",
        partial(eight_bit, strategy="scalar", name="weight_scale_inv", activation_scale=INPUT_SCALE[0]),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fp8-inverse-row": ("fp8", inverse_fp8, GPTQMODEL_FP8),
    "fp8-inverse-tensor": (
        "fp8",
        partial(inverse_fp8, strategy="scalar"),
        GPTQMODEL_FP8 | {"weight_scale_method": "tensor"},
    ),
    "fp8-inverse-block": (
        "fp8_block",
        partial(inverse_fp8, strategy="block"),
        GPTQMODEL_FP8 | {"weight_scale_method": "block", "weight_block_size": [128, 128]},
    ),
    "modelopt-static": ("fp8", partial(eight_bit, strategy="scalar", input_scale=INPUT_SCALE[0]), MODELOPT),
    "modelopt-dynamic": ("fp8", eight_bit, {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
    "fbgemm": ("fp8", eight_bit, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 6.0}),
}


def checkpoint(folder, format, model_type="llama", **settings):
    """Write a checkpoint in one of `FORMATS`, and return the equivalent float model."""
    _, packer, quantization = FORMATS[format]
    model, tensors = packed(packer, model_type, **settings)
    write(folder, model, tensors, quantization)
    return model
