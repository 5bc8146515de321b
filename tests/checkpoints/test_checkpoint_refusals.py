"""An unsupported or damaged checkpoint raises an error that names the cause."""

import json

import packers
import pytest
import torch
from packers import (
    AUTO_ROUND,
    AWQ,
    BLOCKS,
    DOWN,
    FLOAT8,
    FORMATS,
    GPTQ,
    GPTQMODEL_FP8,
    INT4,
    INT8,
    MODELOPT,
    NATIVE_FP8,
    NVFP4,
    STATIC,
    TOKEN,
    change_tensors,
    checkpoint,
    compressed,
)

from infiniops import QuantizationConfig, hf


def test_a_models_own_code_is_never_run(tmp_path):
    checkpoint(tmp_path, "awq")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(ValueError, match="custom code"):
        hf.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "quant_method"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"pack_dtype": "int16"}, "int16"),
        (AWQ | {"data_type": "nf4"}, "data_type"),
        (AWQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"act_bits": 8}, "act_bits = 8"),
        (GPTQ | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (GPTQ | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (GPTQMODEL_FP8 | {"weight_scale_semantics": "exponent"}, "exponent"),
        (GPTQMODEL_FP8 | {"weight_scale_method": "column"}, "column"),
        (GPTQMODEL_FP8 | {"format": "float8_e5m2"}, "e5m2"),
        (GPTQMODEL_FP8 | {"activation_scheme": "static"}, "with inverse scales"),
        (GPTQMODEL_FP8 | {"adapter": {"name": "lora"}}, "adapter"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size = 32"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "mlx"),
        (AUTO_ROUND | {"backend": "auto_round:exllamav2"}, "exllamav2"),
        (compressed("mxfp4-pack-quantized", NVFP4), "group_size = 16"),
        (MODELOPT | {"kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo"),
        (MODELOPT | {"config_groups": {"a": {"input_activations": {"dynamic": True}}}}, "dynamic"),
        (compressed("pack-quantized", INT4 | {"sub_block_structure": [1, 16]}), "sub_block_structure"),
        (compressed("float-quantized", FLOAT8, FLOAT8 | TOKEN | {"scale_dtype": "torch.uint8"}), "scale_dtype"),
        (GPTQ | {"bits": 3}, "bits = 3"),
        (GPTQ | {"group_size": 24}, "group_size = 24"),
        (GPTQ | {"format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (NATIVE_FP8 | {"weight_block_size": [64, 64]}, r"\[64, 64\]"),
        (NATIVE_FP8 | {"fmt": "e5m2"}, "e5m2"),
        (compressed("nvfp4-pack-quantized", INT4 | {"type": "float"}), "nvfp4"),
        (compressed("dense", INT4), "dense"),
        (compressed("int-quantized", None, INT8 | TOKEN), "only the activations"),
        (compressed("pack-quantized", INT4 | {"num_bits": 2}), "int2"),
        (compressed("pack-quantized", NVFP4), "float4"),
        (compressed("naive-quantized", FLOAT8 | BLOCKS), "fp8a16 weights' strategy"),
        (compressed("int-quantized", INT8 | {"symmetric": False}, INT8 | TOKEN), "symmetric"),
        (compressed("int-quantized", INT4 | {"num_bits": 8}, INT8 | TOKEN), '"group"'),
        (compressed("pack-quantized", INT4, FLOAT8 | TOKEN), "input_activations' type"),
        (compressed("pack-quantized", INT4, INT8 | STATIC), "input_activations' dynamic"),
        (compressed("pack-quantized", INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed("pack-quantized", INT4, transform_config={"config_groups": {"r": {}}}), "transform_config"),
        (compressed("pack-quantized", INT4, kv_cache_scheme=INT4), "kv_cache_scheme"),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, settings, says):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    for read in (hf.load, QuantizationConfig.load):
        with pytest.raises(NotImplementedError, match=says):
            read(tmp_path)


@pytest.mark.parametrize(
    ("format", "changes", "says"),
    [
        ("awq", {"group_size": 32}, r"scales is \[\d, \d+\], but the config says"),
        ("awq", {"quant_method": "gptq"}, r"qweight is \[\d+, \d+\], but the config says"),
        ("gptq-old", {"checkpoint_format": "gptq_v2"}, "is in checkpoint_format gptq, not gptq_v2"),
        ("awq", {"zero_point": False}, "qzeros is not all 8"),
        ("modelopt-static", {"quant_algo": None, "config_groups": None}, "no quant_algo"),
        ("gptq-v2", {"dynamic": {".*down": {"format": "gptq"}}}, "disagree on checkpoint_format"),
        ("gptq", {"dynamic": [3]}, "malformed"),
        ("gptq", {"dynamic": {"(": {}}}, "not a regular expression"),
        ("ct-int4", {"ignore": [DOWN]}, f"{DOWN} is stored quantized"),
        ("fp8-block", {"weight_block_size": None}, "weight_scale_inv is"),
        ("fp8-tensor", {"activation_scheme": "static"}, "input_scale is missing"),
        ("gptq-v2", {"format": "gptq"}, "disagree on checkpoint_format"),
        ("gptq-8-act-order", {"checkpoint_format": "gptq"}, "is in checkpoint_format gptq_v2, not gptq"),
        ("gptq-8", {"bits": 4}, r"qweight is \[\d+, \d+\], but the config says"),
        ("gptq-old", {"desc_act": True}, "g_idx is missing"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_refused(tmp_path, format, changes, says):
    _, packer, settings = FORMATS[format]
    with pytest.raises(ValueError, match=says):
        hf.load(packers.write(tmp_path, *packers.packed(packer), settings | changes), device="cpu")


@pytest.mark.parametrize(
    "format", ["awq", "gptq-act-order", "ct-int4-act-order", "ct-int8-static-asymmetric", "fp8-block", "fbgemm"]
)
def test_any_tensor_that_is_missing_or_misshapen_or_of_another_dtype_is_named(tmp_path, format):
    _, packer, settings = FORMATS[format]
    model, tensors = packers.packed(packer)
    for name in (name for name in tensors if name.startswith((DOWN, "model.norm")) and "_shape" not in name):
        others, tensor = {key: each for key, each in tensors.items() if key != name}, tensors[name]
        cast = tensor.float().int() if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.half()
        for damaged in ({}, {name: torch.stack([tensor, tensor])}, {name: cast}):
            with pytest.raises((ValueError, NotImplementedError), match=name.removesuffix(".weight")):
                hf.load(packers.write(tmp_path, model, others | damaged, settings), device="cpu")


@pytest.mark.parametrize(
    ("format", "name", "tensor", "says"),
    [
        ("gptq", f"{DOWN}.bias", torch.ones(128), "bias, for which its config leaves no place"),
        ("gptq", f"{DOWN}.g_idx", torch.full((320,), 3), f"{DOWN}: .*g_idx must be from 0 to 2"),
        ("gptq", f"{DOWN}.scales", torch.full((3, 128), torch.nan), "scales holds NaN"),
        ("awq", "model.layers.1.input_layernorm.weight", torch.ones(128), "layers.1.input_layernorm.weight, for which"),
        ("awq", f"{DOWN}.weight", torch.ones(128, 320), "weight has no meaning"),
        ("ct-int4", f"{DOWN}.weight_shape", torch.tensor([128, 316]), r"holds \[128, 316\]"),
        ("ct-int8", f"{DOWN}.weight_zero_point", torch.ones(128, 1, dtype=torch.int8), "is not zero"),
        ("modelopt-nvfp4", f"{DOWN}.pre_quant_scale", torch.ones(320), "pre_quant_scale has no meaning"),
        ("ct-int8-static", f"{DOWN}.input_scale", torch.zeros(1), "must be positive"),
    ],
)
def test_a_tensor_that_would_change_the_result_is_never_ignored(tmp_path, format, name, tensor, says):
    checkpoint(tmp_path, format)
    change_tensors(tmp_path, lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(ValueError, match=says):
        hf.load(tmp_path, device="cpu")


def test_quantized_tensors_with_no_settings_or_no_linear_layer_are_refused(tmp_path):
    model, tensors = packers.packed(packers.gptq)
    with pytest.raises(NotImplementedError, match=r"qweight.*no settings"):
        hf.load(packers.write(tmp_path, model, tensors, None))
    with pytest.raises(ValueError, match="not a quantized model"):
        QuantizationConfig.load(tmp_path)
    model, tensors = packers.packed(packers.gptq)
    tensors["model.embed_tokens.qweight"] = torch.zeros(16, 320, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match=r"embed_tokens is quantized, but is not a linear layer"):
        hf.load(packers.write(tmp_path, model, tensors, GPTQ))


@pytest.mark.parametrize(("format", "part"), [("gptq-act-order", "g_idx"), ("ct-int4-act-order", "weight_g_idx")])
def test_a_layer_needs_a_g_idx_if_others_have_one(tmp_path, format, part):
    model, tensors = packers.packed(FORMATS[format][1])
    del tensors[f"{DOWN}.{part}"]
    with pytest.raises(ValueError, match=f"{DOWN}.{part} is missing, although"):
        hf.load(packers.write(tmp_path, model, tensors, FORMATS[format.removesuffix("-act-order")][2]))


@pytest.mark.parametrize("format", ["awq", "gptq", "ct-int4", "fp8-block", "fbgemm"])
def test_float_weights_under_settings_that_quantize_them_are_refused(tmp_path, format):
    model = packers.float_model()
    with pytest.raises(ValueError, match="every layer is stored in floating point"):
        hf.load(packers.write(tmp_path, model, model.state_dict(), FORMATS[format][2]))


@pytest.mark.parametrize(("model_type", "block"), [("falcon", "transformer.h.0"), ("gpt_neox", "gpt_neox.layers.0")])
def test_awqs_scaled_activations_are_refused_by_name(tmp_path, model_type, block):
    checkpoint(tmp_path, "awq", model_type)
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{block}.mlp.act.scales": torch.ones(320)}))
    with pytest.raises(NotImplementedError, match=rf"AWQ's scaled activations \({block}.mlp.act.scales"):
        hf.load(tmp_path)
