"""A saved config names the layers that each reader looks for, and no other module."""

import json
import re
from copy import deepcopy

import pytest
import torch
import transformers
from support import relative_error
from tiny_mixtures import IDS, experts_of, mixture, with_weights_of

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.hf.saving.targets import fused_targets

MIXED = QuantizationConfig("w8a16", overrides={"experts": {"scheme": "w4a16", "symmetric": True, "group_size": 32}})


def saved_settings(model, folder):
    hf.save(model, folder)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def selects(targets, name):
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in targets)


def bits_of(settings, name):
    return [
        each["weights"]["num_bits"] for each in settings["config_groups"].values() if selects(each["targets"], name)
    ]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_targets_select_the_experts_and_no_module_but_linear_layers(tmp_path, model_type):
    floats = mixture(model_type)
    settings = saved_settings(quantize_(deepcopy(floats), MIXED), tmp_path)
    assert {type(module) for name, module in floats.named_modules() if bits_of(settings, name)} == {torch.nn.Linear}
    for name in ("0.gate_proj", "3.up_proj", "127.down_proj"):
        assert bits_of(settings, f"model.layers.1.mlp.experts.{name}") == [4]
    # transformers decodes the experts by the first group that has such an expression.
    assert [
        group["weights"]["num_bits"]
        for group in settings["config_groups"].values()
        if any(each.startswith("re:") and "experts" in each for each in group["targets"])
    ] == [4]


def test_fused_layers_are_named_with_their_parts_and_are_not_read_back(tmp_path):
    config = QuantizationConfig("w8a16", ignore=["lm_head", "layers.1.self_attn"], overrides=MIXED.overrides)
    floats = mixture(mlp_only_layers=[0])
    model = quantize_(deepcopy(floats), config)
    del model.infiniops_config  # The config is then made from the targets.
    settings = saved_settings(model, tmp_path)
    fused = [f"model.layers.{each}" for each in ("0.mlp.gate_up_proj", "0.self_attn.qkv_proj", "1.self_attn.qkv_proj")]
    assert [bits_of(settings, name) for name in fused] == [[8], [8], []]
    assert [selects(settings["ignore"], name) for name in fused] == [False, False, True]
    read_back = QuantizationConfig.load(tmp_path)
    assert "fused" not in str(read_back)
    for other in (hf.load(tmp_path, device="cpu"), quantize_(floats, read_back)):
        assert relative_error(other(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize("parent", ["model.layers.12.mlp", "model.layers.1.mlp.shared_experts", "model.merger"])
def test_a_fused_layer_is_named_only_if_all_its_parts_are(parent):
    targets = fused_targets([f"{parent}.gate_proj", f"{parent}.up_proj", "model.layers.2.mlp.gate_proj"])
    assert selects(targets, f"{parent}.gate_up_proj")
    assert selects(targets, f"language_model.{parent}.gate_up_proj")
    assert not any(selects(targets, f"model.layers.{number}.mlp.gate_up_proj") for number in (1, 2, 120))


@pytest.mark.integration
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "deepseek_v3"])
def test_transformers_reads_a_mixture_with_several_groups(tmp_path, model_type):
    floats = mixture(model_type, **{"mlp_only_layers": [0]} if model_type == "qwen3_moe" else {})
    hf.save(model := quantize_(deepcopy(floats), MIXED), tmp_path)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert relative_error(opened(IDS).logits, with_weights_of(floats, model)(IDS).logits) < 1e-4


@pytest.mark.integration
@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 128), (64, 96), (128, 256), (256, 128), (256, 256)])
def test_transformers_reads_fp8_block_experts_only_if_each_matrix_is_one_block(tmp_path, hidden, intermediate):
    model = quantize_(mixture(hidden_size=hidden, moe_intermediate_size=intermediate, num_hidden_layers=1), "fp8_block")
    hf.save(model, tmp_path)
    if max(hidden, intermediate) > 128:
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        [theirs] = experts_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
        torch.testing.assert_close((theirs.gate_up_proj, theirs.down_proj), experts_of(model)[0].dequantize())


def test_an_override_for_one_projection_of_the_experts_says_that_they_are_one_module():
    with pytest.raises(ValueError, match="a layer's experts are one module, named `experts`"):
        quantize_(mixture(), QuantizationConfig(overrides={"re:.*experts.*down_proj": "w8a16"}))
