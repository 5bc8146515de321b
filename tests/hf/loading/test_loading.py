"""Loading tiny random models, and what a faulty checkpoint or argument raises."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import DEFAULT_DISPATCH, relative_error
from tiny_models import PROMPTS, save

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.nn import LinearFP8, LinearW4, LinearW8A8


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("scheme", "kind", "error"),
    [
        ("w8a8", LinearW8A8, 0.1),
        ("fp8", LinearFP8, 0.35),
        ("fp8_block", LinearFP8, 0.35),
        ("w4a16", LinearW4, 0.7),
        ("w4a8", LinearW4, 0.7),
    ],
)
def test_load_swaps_the_linear_layers(tmp_path, device, scheme, kind, error):
    model, original = hf.load(save(tmp_path), scheme, device=device), hf.load(tmp_path, device=device)
    assert isinstance(model, transformers.LlamaForCausalLM)
    assert type(model.model.layers[1].mlp.down_proj) is kind
    assert type(model.lm_head) is type(original.model.layers[1].mlp.down_proj) is torch.nn.Linear
    assert relative_error(model(PROMPTS.to(device)).logits, original(PROMPTS.to(device)).logits) < error


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "error", "says"),
    [
        (lambda tensors: tensors.pop(UP), ValueError, f"lacks 1 of the model's tensors, such as {UP}"),
        (lambda tensors: tensors.update({UP: torch.ones(3, 64)}), ValueError, rf"{UP} in .* is \[3, 64\]"),
        (lambda tensors: tensors.update({f"{UP}_scale": torch.ones(1)}), NotImplementedError, "already quantized"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), RuntimeError, "NaN"),
    ],
)
def test_a_damaged_checkpoint_never_gives_text(tmp_path, damage, error, says):
    tensors = {name: tensor.clone() for name, tensor in load_file(save(tmp_path) / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(error, match=says):
        hf.generate(hf.load(tmp_path, "w8a8", device="cpu"), PROMPTS)


def test_a_truncated_file_is_named(tmp_path):
    weights = save(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ValueError, match=f"cannot read the model {tmp_path}"):
        hf.load(tmp_path)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        hf.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"hidden_act": "SILU"}, "hidden_act is 'SILU'"),
        ({"rope_parameters": {"rope_type": "Yarn", "rope_theta": 1e4}}, "rope_parameters.rope_type is 'Yarn'"),
    ],
)
def test_a_name_that_transformers_does_not_know_is_traced_to_its_key(tmp_path, change, says):
    config = save(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=f"config.json of {tmp_path}.*{says}"):
        hf.load(tmp_path)


def test_the_weights_are_those_that_the_config_names(tmp_path):
    expected, config = hf.load(save(tmp_path), device="cpu").lm_head.weight, tmp_path / "config.json"
    (tmp_path / "model.safetensors").rename(tmp_path / "named.safetensors")
    (tmp_path / "model.safetensors").write_text("other weights")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "named.safetensors"}))
    hf.save(hf.load(tmp_path, device="cpu"), tmp_path / "saved")
    assert torch.equal(hf.load(tmp_path / "saved", device="cpu").lm_head.weight, expected)


def test_generation_settings_in_an_older_config_are_kept(tmp_path):
    (save(tmp_path) / "generation_config.json").unlink()
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 1.7, "suppress_tokens": [5]}))
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    hf.save(hf.load(tmp_path, "w8a8", device="cpu"), tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        assert hf.load(folder, device="cpu").generation_config.to_dict() == expected.to_dict()
    assert expected.repetition_penalty == 1.7


def test_an_adapter_is_refused_with_or_without_its_model(tmp_path):
    (save(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(NotImplementedError, match=rf"adapter=.*move adapter_config\.json out of {tmp_path}"):
        hf.load(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(NotImplementedError, match="adapter="):
        hf.load(tmp_path)


def test_naming_the_default_scheme_differs_from_leaving_it_out(tmp_path):
    hf.save(hf.load(save(tmp_path), "w8a8", device="cpu"), tmp_path / "saved")
    (tmp_path / "named.yaml").write_text("{scheme: w4a16, kv_cache: fp8}")
    (tmp_path / "cache.yaml").write_text("kv_cache: fp8")
    for config in ("w4a16", QuantizationConfig("w4a16", kv_cache="fp8"), tmp_path / "named.yaml"):
        with pytest.raises(ValueError, match="already quantized, as w8a8"):
            hf.load(tmp_path / "saved", config, device="cpu")
    for config in (pickle.loads(pickle.dumps(QuantizationConfig(kv_cache="fp8"))), tmp_path / "cache.yaml"):
        assert hf.load(tmp_path / "saved", config, device="cpu").infiniops_kv_cache == "fp8"


def test_a_config_without_a_cache_format_keeps_the_models(tmp_path):
    hf.save(hf.load(save(tmp_path), QuantizationConfig("w8a8", kv_cache="fp8"), device="cpu"), tmp_path / "saved")
    model = hf.load(tmp_path / "saved", "w8a8", device="cpu")
    assert model.infiniops_kv_cache == "fp8"
    assert quantize_(model, QuantizationConfig("w8a8", ignore=())).infiniops_kv_cache == "fp8"


def test_save_pretrained_of_a_quantized_model_does_not_replace_its_source(tmp_path):
    with pytest.raises(ValueError, match="own source"):
        hf.load(save(tmp_path), "w8a8", device="cpu").save_pretrained(tmp_path)


def test_an_argument_of_the_wrong_type_is_named(tmp_path):
    model = hf.load(save(tmp_path), device="cpu")
    with pytest.raises(TypeError, match="name or folder must be a string or a path, got LlamaForCausalLM"):
        hf.load(model)
    with pytest.raises(TypeError, match=r"config must be a QuantizationConfig.*got dict"):
        hf.load(tmp_path, {"scheme": "w8a8"})
    with pytest.raises(TypeError, match=r"hf.load: dtype must be .*torch.bfloat16.*got 'bfloat16'"):
        hf.load(tmp_path, dtype="bfloat16")
