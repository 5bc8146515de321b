"""Tiny checkpoints in the formats that vLLM reads, and the settings that keep vLLM on loopback."""

from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from unittest.mock import patch

import packers
import torch
from packers import FLOAT8, GPTQ, INT4, INT8, STATIC, TOKEN, compressed, compressed_int4, eight_bit, gptq, int8

from infiniops import QuantizationConfig, hf, quantize_

# Left alone, vLLM reports usage, and finds its address by opening a socket to a public host.
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
NO_VLLM = "needs vLLM: .ci/vllm installs it and runs these tests"
OLD = bool(find_spec("vllm")) and version("vllm").startswith("0.26")
"""vLLM 0.26 reads act-order, which 0.36 refuses. Only 0.36 reads W4A8 with zero points."""

_SIZES = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 768, "max_position_embeddings": 128}
_SHARED = (
    *("awq", "ct-int4", "ct-int4-act-order", "ct-int8", "ct-int8-asymmetric", "ct-int8-static"),
    *("ct-int8-static-asymmetric", "ct-fp8", "ct-fp8-static", "ct-fp8-block", "fp8-block"),
    *("ct-w8a16", "ct-fp8a16", "ct-mxfp4"),
)
_symmetric_gptq, _SYMMETRIC_GPTQ = partial(gptq, symmetric=True), GPTQ | {"sym": True}  # vLLM reads no other.
_nvfp4 = partial(packers.nvfp4, global_scale=torch.tensor(2.0**-15))  # vLLM keeps one for joined projections.
_ROWS = {"num_bits": 4, "type": "int", "strategy": "channel"}


def _with_one_scale(n, k):
    """Pack per-tensor fp8 whose scale is the same in every layer, so that vLLM joins layers without requantizing."""
    codes, scale = torch.randint(-128, 128, (n, k)).to(packers.FP8), torch.tensor(2.0**-12)
    return {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": packers.INPUT_SCALE[0].clone(),
    }, codes.float() * scale


FORMATS = {name: packers.FORMATS[name] for name in _SHARED} | {
    "gptq": ("w4a16", _symmetric_gptq, _SYMMETRIC_GPTQ),
    "gptq-rows": ("w4a16", partial(_symmetric_gptq, group_size=-1), _SYMMETRIC_GPTQ | {"group_size": -1}),
    "gptq-act-order": ("w4a16", partial(_symmetric_gptq, act_order=True), _SYMMETRIC_GPTQ | {"desc_act": True}),
    "ct-int4-symmetric": (
        "w4a16",
        partial(compressed_int4, symmetric=True),
        compressed("pack-quantized", INT4 | {"symmetric": True}),
    ),
    "ct-int4-rows": (
        "w4a16",
        partial(compressed_int4, group_size=-1),
        compressed("pack-quantized", _ROWS | {"symmetric": False}),
    ),
    "ct-int8-tensor": (
        "w8a8",
        partial(int8, strategy="tensor"),
        compressed("int-quantized", INT8 | STATIC, INT8 | TOKEN),
    ),
    "ct-fp8-channel-static": (
        "fp8",
        partial(eight_bit, input_scale=packers.INPUT_SCALE),
        compressed("float-quantized", FLOAT8, FLOAT8 | STATIC),
    ),
    "fp8-tensor": (
        "fp8",
        partial(eight_bit, strategy="scalar"),
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
    ),
    "modelopt-static": ("fp8", _with_one_scale, packers.MODELOPT),
    "gptq-8": ("w8a16", partial(_symmetric_gptq, bits=8), _SYMMETRIC_GPTQ | {"bits": 8}),
    "ct-nvfp4a16": ("nvfp4", _nvfp4, compressed("nvfp4-pack-quantized", packers.NVFP4)),
    "ct-nvfp4": ("nvfp4", partial(_nvfp4, input_global_scale=packers.INPUT_SCALE), packers.FORMATS["ct-nvfp4"][2]),
    "modelopt-nvfp4": (
        "nvfp4",
        partial(_nvfp4, modelopt=True, input_scale=packers.INPUT_SCALE[0]),
        packers.FORMATS["modelopt-nvfp4"][2],
    ),
}
if not OLD:
    del FORMATS["gptq-act-order"], FORMATS["ct-int4-act-order"]


def dtype_of(scheme):
    """The packers' scales are exact in it."""
    return "float16" if scheme in ("w4a16", "w8a16") else "bfloat16"


def write_checkpoint(folder, format, architecture="LlamaForCausalLM", order_seed=0):
    """Write a Llama with biases in a format or a row like those of `FORMATS`, and return the equivalent float model."""
    scheme, packer, settings = FORMATS[format] if isinstance(format, str) else format
    # Projections that read the same input have the same act-order, and vLLM relies on that when it joins them.
    order = partial(lambda draw, k: draw(k, generator=torch.Generator().manual_seed(order_seed)), torch.randperm)
    with patch("torch.randperm", order):
        model, tensors = packers.packed(packer, attention_bias=True, mlp_bias=True, **_SIZES)
    model.config.architectures = [architecture]
    model.config.dtype = dtype_of(scheme)
    packers.write(folder, model, tensors, settings)
    return model


SAVED = {f"saved-{scheme}": QuantizationConfig(scheme) for scheme in ("w4a16", "w4a8", "w8a8", "fp8", "fp8_block")}
SAVED |= {f"saved-{scheme}-symmetric": QuantizationConfig(scheme, symmetric=True) for scheme in ("w4a16", "w4a8")}
WEIGHT_ONLY = ("w8a16", "fp8a16", "mxfp4", "nvfp4")
SAVED |= {f"saved-weight_only-{scheme}": QuantizationConfig(scheme) for scheme in WEIGHT_ONLY}
if OLD:
    del SAVED["saved-w4a8"]


def write_saved(folder, name, architecture="LlamaForCausalLM"):
    """Write a Llama with `hf.save`, and return it."""
    model = quantize_(packers.float_model(attention_bias=True, mlp_bias=True, **_SIZES).bfloat16(), SAVED[name])
    hf.save(model, folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", architecture))
    return model
