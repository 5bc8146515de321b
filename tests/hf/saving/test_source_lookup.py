"""A model from `from_pretrained` is saved with its own source's tokenizer and templates, or refused."""

from unittest.mock import Mock

import pytest
import torch
from mock_hub import REPO, serving
from packers import float_model
from transformers import AutoModelForCausalLM

from infiniops import hf, quantize_

load = AutoModelForCausalLM.from_pretrained


def publish(folder, template, model=None):
    (model or float_model()).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture
def saved_template(tmp_path):
    def save(model):
        hf.save(quantize_(model, "w8a8"), tmp_path / "saved")
        return (tmp_path / "saved/chat_template.jinja").read_text()

    return save


def test_each_revision_and_subfolder_gets_its_own_template(tmp_path, saved_template):
    publish(tmp_path / "main/inner", "inner")
    with serving(tmp_path / "cache") as hub:
        hub.push(publish(tmp_path / "main", "main"))
        hub.push(publish(tmp_path / "v2", "v2"), "v2")
        assert saved_template(load(REPO, cache_dir=tmp_path / "elsewhere")) == "main"
        assert saved_template(load(REPO, revision="v2")) == "v2"
        assert saved_template(load(REPO, subfolder="inner")) == "inner"
        assert saved_template(load(REPO, dtype=torch.bfloat16)) == "main"
    assert saved_template(load(tmp_path / "main", subfolder="inner")) == "inner"


def test_sources_that_differ_only_in_their_templates_are_refused(tmp_path, saved_template):
    model = float_model()
    model.save_pretrained(publish(tmp_path / "model", "main", model) / "copy")
    hf.save(hf.load(tmp_path / "model", "w8a8", device="cpu"), tmp_path / "model/quantized")
    (tmp_path / "model/quantized/chat_template.jinja").write_text("edited")
    assert saved_template(load(tmp_path / "model")) == "main"
    (tmp_path / "model/copy/chat_template.jinja").write_text("copy")
    with pytest.raises(OSError, match=r"tokenizer=.*model or .*copy, whose tokenizers or templates differ"):
        saved_template(load(tmp_path / "model", subfolder="copy"))


def test_a_relative_path_that_now_names_another_model_is_refused(tmp_path, saved_template, monkeypatch):
    monkeypatch.chdir(publish(tmp_path / "here/model", "here").parent)
    model = load("model")
    model.resize_token_embeddings(100, mean_resizing=False)
    assert saved_template(model) == "here"
    monkeypatch.chdir(publish(tmp_path / "there/model", "there").parent)
    with pytest.raises(OSError, match=r"tokenizer=.*other weights"):
        saved_template(model)
    hf.save(model, tmp_path / "saved", tokenizer=Mock())
    assert not (tmp_path / "saved/chat_template.jinja").exists()


def test_a_trained_model_keeps_the_files_of_its_absolute_path(tmp_path, saved_template):
    model = load(publish(tmp_path / "model", "main"))
    model.model.norm.weight.data += 1
    assert saved_template(model) == "main"


def test_a_fine_tuned_model_keeps_the_files_of_its_name_or_relative_path(tmp_path, saved_template, monkeypatch):
    monkeypatch.chdir(publish(tmp_path / "model", "main").parent)
    with serving(tmp_path / "cache") as hub:
        hub.push(tmp_path / "model")
        for model in (load(REPO), load("model")):
            for weight in model.requires_grad_(False).parameters():
                weight += 0.1 * weight.abs().mean() * torch.randn_like(weight)
            assert saved_template(model) == "main"


def test_a_model_from_pickled_weights_keeps_its_files(tmp_path, saved_template, monkeypatch):
    model = float_model()
    torch.save(model.state_dict(), publish(tmp_path / "model", "main", model) / "pytorch_model.bin")
    (tmp_path / "model/model.safetensors").unlink()
    monkeypatch.chdir(tmp_path)
    assert saved_template(load("model")) == "main"
