"""`save_pretrained` of a model with our layers writes what `hf.save` writes, and honours or refuses each argument."""

import json
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from packers import IDS, checkpoint
from round_trips import contents, source, weights
from transformers import AutoModelForCausalLM

from infiniops import QuantizationConfig, hf, quantize_

CONFIG = QuantizationConfig("w4a16", kv_cache="fp8", ignore=())


def from_pretrained(folder, config=None):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=hf.InfiniOpsConfig(config))


@pytest.fixture
def model(tmp_path):
    (source(tmp_path) / "tokenizer.json").write_text("the source's")
    return from_pretrained(tmp_path / "source", CONFIG)


def test_each_way_to_quantize_saves_the_same_checkpoint(model, tmp_path):
    hf.save(hf.load(tmp_path / "source", CONFIG, device="cpu"), tmp_path / "expected")
    model.save_pretrained(tmp_path / "0")
    hf.load(tmp_path / "source", CONFIG, device="cpu").save_pretrained(tmp_path / "1")
    quantize_(AutoModelForCausalLM.from_pretrained(tmp_path / "source"), CONFIG).save_pretrained(tmp_path / "2")
    assert all(contents(tmp_path / name) == contents(tmp_path / "expected") for name in "012")
    loaded = from_pretrained(tmp_path / "0")
    torch.testing.assert_close(weights(loaded), weights(model), rtol=0, atol=0)
    assert loaded.infiniops_kv_cache == "fp8"


def test_a_model_saves_when_only_its_decoder_was_given_to_quantize(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source(tmp_path))
    quantize_(model.model, "w8a8")
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(weights(from_pretrained(tmp_path / "saved")), weights(model), rtol=0, atol=0)


def quantize_the_layers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    quantize_(model.model.layers, "w8a8")
    return model


WAYS = {
    "from_pretrained": lambda folder: from_pretrained(folder, CONFIG),
    "hf.load": lambda folder: hf.load(folder, CONFIG, device="cpu"),
    "quantize_": lambda folder: quantize_(AutoModelForCausalLM.from_pretrained(folder), CONFIG),
    "some modules": quantize_the_layers,
}


def settings(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("way", WAYS)
def test_saving_the_config_alone_leaves_each_folder_describing_its_own_tensors(tmp_path, way):
    model, saved = WAYS[way](original := source(tmp_path)), tmp_path / "saved"
    model.save_pretrained(saved)
    for folder in (saved, original):
        before, config = settings(folder), deepcopy(model.config)
        config.pad_token_id = 7
        config.save_pretrained(folder)
        assert settings(folder) == before | {"pad_token_id": 7}
    torch.testing.assert_close(weights(from_pretrained(saved)), weights(model), rtol=0, atol=0)
    model.save_pretrained(saved)  # The folder still counts as ours.
    model.config.save_pretrained(tmp_path / "empty")
    assert "quantization_config" not in settings(tmp_path / "empty")


def test_the_config_of_another_format_stays_when_the_config_is_saved(tmp_path):
    checkpoint(tmp_path, "awq")
    model, before = hf.load(tmp_path, device="cpu"), settings(tmp_path)
    model.config.to_json_file(tmp_path / "config.json")
    assert settings(tmp_path)["quantization_config"] == before["quantization_config"]
    assert torch.equal(hf.load(tmp_path, device="cpu")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("way", WAYS)
def test_a_quantized_models_config_loads_its_checkpoint(tmp_path, way):
    model = WAYS[way](source(tmp_path))
    model.save_pretrained(tmp_path / "saved")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", config=model.config)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_a_float_model_with_a_quantized_ones_config_is_saved_as_float(tmp_path):
    model = hf.load(source(tmp_path), "w8a8", device="cpu")
    model.save_pretrained(tmp_path / "saved")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "source", config=model.config)
    assert torch.equal(reloaded(IDS).logits, expected(IDS).logits)
    built = type(model)(model.config).eval()
    built.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in settings(tmp_path / "saved")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(IDS).logits, built(IDS).logits)


def test_shards_and_other_processes(model, tmp_path):
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not (tmp_path / "saved").exists()
    model.save_pretrained(tmp_path / "saved", max_shard_size="60KB", state_dict=None, safe_serialization=True)
    assert len(list(tmp_path.glob("saved/*.safetensors"))) > 2
    torch.testing.assert_close(weights(from_pretrained(tmp_path / "saved")), weights(model), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "saved")
    assert [path.name for path in tmp_path.glob("saved/model*")] == ["model.safetensors"]


def test_an_argument_that_cannot_be_honoured_is_named(model, tmp_path):
    refused = {"state_dict": {}, "push_to_hub": True, "token": "hf_notarealtoken", "variant": "fp16", "repo_id": "a/b"}
    refused |= {"save_original_format": False, "distributed_checkpoint": True, "safe_serialization": False}
    for name, value in (*refused.items(), ("max_shard_size", "large"), ("max_shard_size", 0)):
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=name):
            model.save_pretrained(tmp_path / "saved", **{name: value})
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("tokenizer_first", [True, False])
def test_a_tokenizer_saved_to_the_same_folder_stays(model, tmp_path, tokenizer_first):
    folder = tmp_path / "saved"
    folder.mkdir() if tokenizer_first else model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text("mine")
    for _ in range(2):
        model.save_pretrained(folder)
        assert (folder / "tokenizer.json").read_text() == "mine"
    assert weights(from_pretrained(folder))


def test_another_model_is_replaced_only_on_request(model, tmp_path):
    other = source(tmp_path / "other")
    (other / "tokenizer.json").write_text("another")
    before = contents(other)
    with pytest.raises(FileExistsError, match="did not write"):
        model.save_pretrained(other)
    assert contents(other) == before
    model.save_pretrained(other, overwrite=True)
    assert (other / "tokenizer.json").read_text() == "the source's"


@pytest.mark.integration
def test_a_pickled_model_in_a_new_process_refuses_until_hf_is_imported(tmp_path):
    model = quantize_(AutoModelForCausalLM.from_pretrained(source(tmp_path)), "w8a8")
    torch.save(model, tmp_path / "model.pt")
    code = """
import os, pytest, torch
model = torch.load("model.pt", weights_only=False)
with pytest.raises(NotImplementedError, match="infiniops.hf.save"):
    model.save_pretrained("saved")
assert not os.path.exists("saved")
import infiniops.hf
model.save_pretrained("saved")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(weights(from_pretrained(tmp_path / "saved")), weights(model), rtol=0, atol=0)
