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
    """Pack 4-bit codes into int32 along the last dimension. Nibble i holds element `order[i]` of its eight.

    An order of four packs bytes in the same way.
    """
    count = len(order)
    return signed(sum(codes[..., each::count].long() << 32 // count * place for place, each in enumerate(order)))


def signed(values):
    return ((values + 2**31) % 2**32 - 2**31).int()


def scales(*shape, size):
    return size * (0.5 + torch.rand(shape))


def grouped(n, k, group_size, symmetric=False, act_order=False, bits=4):
    g_idx = (torch.randperm(k) if act_order else torch.arange(k)) // (k if group_size == -1 else group_size)
    codes, scale = torch.randint(2**bits, (n, k)), scales(n, int(g_idx.max()) + 1, size=0.08 / 2**bits).half()
    zeros = torch.full(scale.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scale.shape)
    return codes, scale, zeros, g_idx.int(), (codes - zeros[:, g_idx]) * scale.float()[:, g_idx]


def awq(n, k, group_size=64, symmetric=False):
    codes, scale, zeros, _, weight = grouped(n, k, group_size, symmetric)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": pack_int32(codes.T, order), "qzeros": pack_int32(zeros.T, order), "scales": scale.T}, weight


def gptq(n, k, group_size=128, v2=False, with_g_idx=True, bits=4, **form):
    codes, scale, zeros, g_idx, weight = grouped(n, k, group_size, bits=bits, **form)
    order, ones = range(32 // bits), {4: 0x11111111, 8: 0x01010101}[bits]
    qzeros = signed(pack_int32(zeros.T, order).long() - (0 if v2 else ones))
    parts = {"qweight": pack_int32(codes, order).T, "qzeros": qzeros, "scales": scale.T}
    return parts | ({"g_idx": g_idx} if with_g_idx else {}), weight


def compressed_int4(n, k, group_size=64, symmetric=False, act_order=False, unpacked=(), bits=4):
    codes, scale, zeros, g_idx, weight = grouped(n, k, group_size, symmetric, act_order, bits)
    order, middle = range(32 // bits), 2 ** (bits - 1)
    parts = {"weight_packed": pack_int32(codes, order), "weight_shape": torch.tensor([n, k])}
    parts = {"weight": (codes - middle).to(torch.int8)} if "codes" in unpacked else parts
    if not symmetric:
        packed_zeros = pack_int32(zeros.T, order).T
        parts["weight_zero_point"] = (zeros - middle).to(torch.int8) if "zeros" in unpacked else packed_zeros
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


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4(n, k, multipliers):
    codes = torch.randint(16, (n, k))
    weight = E2M1[codes] * multipliers.repeat_interleave(k // multipliers.shape[1], dim=1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), weight


def mxfp4(n, k):
    exponents = torch.randint(118, 122, (n, k // 32))
    codes, weight = fp4(n, k, 2.0 ** (exponents - 127))
    return {"weight_packed": codes, "weight_scale": exponents.byte()}, weight


def nvfp4(n, k, modelopt=False, global_scale=None, **more):
    """compressed-tensors stores the reciprocal of the global scale, which is exact for a power of two."""
    scale, global_scale = scales(n, k // 16, size=200).to(FP8), global_scale or 2.0 ** -torch.randint(14, 17, ())
    codes, weight = fp4(n, k, scale.float() * global_scale)
    parts = {"weight_scale": scale} | {part: tensor.clone() for part, tensor in more.items()}
    if modelopt:
        return parts | {"weight": codes, "weight_scale_2": global_scale.clone()}, weight
    return parts | {"weight_packed": codes, "weight_global_scale": 1 / global_scale[None]}, weight


def compressed(layout, weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    keys = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return keys | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": False}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
FLOAT8 = INT8 | {"type": "float"}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor", "dynamic": False}
BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}
NATIVE_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQMODEL_FP8 = {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "format": "float8_e4m3fn"}
GPTQMODEL_FP8 |= {"weight_scale_semantics": "inverse", "weight_scale_method": "row", "weight_block_size": None}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}
MODELOPT |= {"config_groups": {"group_0": {"targets": ["Linear"], "input_activations": {"dynamic": False}}}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": False, "data_type": "int"}
GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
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
    "gptq-8": ("w8a16", partial(gptq, bits=8), GPTQ | {"bits": 8}),
    "gptq-8-act-order": (
        "w8a16",
        partial(gptq, bits=8, v2=True, symmetric=True, act_order=True),
        GPTQ | {"bits": 8, "sym": True, "desc_act": True, "checkpoint_format": "gptq_v2"},
    ),
    "ct-w8a16": ("w8a16", partial(compressed_int4, bits=8), compressed("pack-quantized", INT4 | {"num_bits": 8})),
    "ct-w8a16-unpacked": ("w8a16", int8, compressed("naive-quantized", INT8)),
    "ct-fp8a16": ("fp8a16", partial(eight_bit, strategy="tensor"), compressed("naive-quantized", FLOAT8 | STATIC)),
    "ct-mxfp4": ("mxfp4", mxfp4, compressed("mxfp4-pack-quantized", MXFP4)),
    "ct-nvfp4": (
        "nvfp4",
        partial(nvfp4, input_global_scale=INPUT_SCALE),
        compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
    ),
    "modelopt-nvfp4": (
        "nvfp4",
        partial(nvfp4, modelopt=True, input_scale=INPUT_SCALE[0]),
        MODELOPT | {"quant_algo": "NVFP4"},
    ),
    "auto-round": (
        "w4a16",
        partial(gptq, group_size=64, v2=True, with_g_idx=False),
        AUTO_ROUND | {"packing_format": "auto_round"},
    ),
}


def checkpoint(folder, format, model_type="llama", **settings):
    """Write a checkpoint in one of `FORMATS`, and return the equivalent float model."""
    _, packer, quantization = FORMATS[format]
    model, tensors = packed(packer, model_type, **settings)
    write(folder, model, tensors, quantization)
    return model
