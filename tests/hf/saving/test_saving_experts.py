"""`hf.save` writes experts as `transformers` and vLLM read them, or refuses to."""

import re
from copy import deepcopy

import pytest
import torch
import transformers
from expert_round_trips import EXPERTS, NAMES, SIZES, SLOW, assert_saves, load, mostly_slow, settings_in
from packers import change_tensors
from safetensors.torch import load_file
from support import relative_error
from tiny_mixtures import IDS, experts_of, mixture, with_weights_of

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.config import SCHEMES

SYMMETRIC = {"scheme": "w4a16", "symmetric": True}


@pytest.mark.parametrize("dtype", mostly_slow([torch.bfloat16, torch.float16, torch.float32], torch.bfloat16))
def test_gpt_oss_with_mxfp4_attention_is_saved_as_it_is_published(tmp_path, dtype):
    floats, name = mixture("gpt_oss", num_hidden_layers=1).to(dtype), "model.layers.0.self_attn.o_proj"
    model = quantize_(deepcopy(floats), "mxfp4")
    hf.save(model, tmp_path)
    assert settings_in(tmp_path)["quant_method"] == "mxfp4"
    stored = load_file(tmp_path / "model.safetensors")[f"{name}.weight"]
    assert torch.equal(stored.float(), model.get_submodule(name).dequantize())
    loaded = hf.load(tmp_path, "mxfp4", device="cpu", dtype=dtype)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)
    assert loaded.infiniops_config == QuantizationConfig.load("mxfp4")

    tuned = floats.get_submodule(name).weight
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{name}.weight": tuned}))
    assert torch.equal(load(tmp_path).get_submodule(name).weight, tuned.float())


@SLOW
@pytest.mark.parametrize("ignore", [["lm_head"], []])
def test_transformers_reads_gpt_oss_with_mxfp4_attention(tmp_path, ignore):
    model = mixture("gpt_oss", tie_word_embeddings=True)
    quantized = quantize_(deepcopy(model), QuantizationConfig("mxfp4", ignore=ignore))
    assert_saves(quantized, tmp_path)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float().requires_grad_(False)
    assert relative_error(opened(IDS).logits, quantized(IDS).logits) < 1e-4


def test_gpt_oss_in_another_scheme_is_saved_only_on_request(tmp_path):
    model = quantize_(mixture("gpt_oss", num_hidden_layers=1), "fp8_block")
    with pytest.raises(NotImplementedError, match=r"every other layer in mxfp4.*portable=False"):
        hf.save(model, tmp_path)
    assert_saves(model, tmp_path, portable=False)


@pytest.mark.parametrize("scheme", mostly_slow(SCHEMES, "w4a16"))
def test_saved_experts_have_one_scheme_and_the_names_that_vllm_expects(tmp_path, scheme):
    model = quantize_(mixture(**SIZES), scheme)
    loaded = assert_saves(model, tmp_path)
    assert experts_of(loaded)[0].down.quantized_weight.settings == experts_of(model)[0].down.quantized_weight.settings
    tensors, settings = load_file(tmp_path / "model.safetensors"), settings_in(tmp_path)
    names = [f"{EXPERTS}.{index}.{name}" for index in range(4) for name in NAMES]
    assert {key.rpartition(".")[0] for key in tensors if ".experts." in key} == {*names}

    assert "model.layers.0.mlp.gate" in settings["ignore"]

    def selects(target):
        return target == "Linear" or all(re.match(target.removeprefix("re:"), name) for name in names)

    [group] = [each for each in settings["config_groups"].values() if any(map(selects, each["targets"]))]
    if size := group["weights"].get("group_size"):
        assert [tensors[f"{name}.weight_scale"].shape[1] * size for name in names[:3]] == [128, 128, 192]
    if scheme == "nvfp4":
        assert torch.equal(*(tensors[f"{name}.weight_global_scale"] for name in names[:2]))


@SLOW
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
def test_transformers_reads_symmetric_experts(tmp_path, model_type):
    model = mixture(model_type, **SIZES)
    quantized = quantize_(deepcopy(model), QuantizationConfig("fp8a16", overrides={"experts": SYMMETRIC}))
    hf.save(quantized, tmp_path)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert relative_error(opened(IDS).logits, with_weights_of(model, quantized)(IDS).logits) < 1e-4


MISREAD = [QuantizationConfig(**SYMMETRIC, overrides={"layers.1": other}) for other in ("w8a16", "fp8a16", "mxfp4")]


@SLOW
@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("config", [QuantizationConfig("nvfp4"), *MISREAD])
def test_transformers_raises_for_experts_that_it_would_misread(tmp_path, config, portable):
    model = quantize_(mixture(), config)
    del model.infiniops_config  # The saved config groups must then tell the scheme.
    assert_saves(model, tmp_path, portable=portable)
    assert QuantizationConfig.load(tmp_path).for_layer(f"{EXPERTS}.0.up_proj").scheme == config.scheme
    assert "cannot_read" not in str(QuantizationConfig.load(tmp_path))
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_experts_that_transformers_would_leave_random_are_saved_only_on_request(tmp_path):
    model = quantize_(mixture("granitemoe", num_hidden_layers=1), "w4a16")
    with pytest.raises(NotImplementedError, match=r"random weights.*portable=False"):
        hf.save(model, tmp_path)
    assert_saves(model, tmp_path, portable=False)
