"""Loading from a Hub on loopback: revisions, subfolders, tokens and outages."""

import pickle
import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from cli.test_cli import run
from mock_hub import REPO, serving
from packers import float_model
from round_trips import contents, weights
from transformers import AutoModelForCausalLM

from infiniops import hf, quantize_
from infiniops.hf.tokenizer import load_tokenizer

PREPROCESSOR_FILES = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
PREPROCESSOR_FILES += ["video_preprocessor_config.json"]


def publish(folder, stop):
    """Save a model with `stop` in each of its files, so that they show which model they belong to."""
    float_model().save_pretrained(folder, max_shard_size="400KB")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {stop}}}')
    (folder / "additional_chat_templates").mkdir()
    for name in PREPROCESSOR_FILES:
        (folder / name).write_text(f"{name} {stop}")
    return folder


def assert_is(model, source, saved):
    torch.testing.assert_close(weights(model), weights(hf.load(source, "w8a8", device="cpu")), rtol=0, atol=0)
    assert model.generation_config.eos_token_id == hf.load(source, device="cpu").generation_config.eos_token_id
    hf.save(model, saved)
    assert all((saved / name).read_text() == (source / name).read_text() for name in PREPROCESSOR_FILES)


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "cache") as hub:
        hub.push(publish(tmp_path / "first", 1))
        yield hub


def test_a_revision_and_a_subfolder_select_the_model(hub, tmp_path):
    first = hub.refs["main"]
    hub.push(publish(tmp_path / "second/inner", 2).parent, "next")
    model = hf.load(REPO, "w8a8", revision="next", subfolder="inner", device="cpu")
    assert model.name_or_path == REPO
    assert_is(model, tmp_path / "second/inner", tmp_path / "saved")
    assert_is(hf.load(REPO, "w8a8", revision=first, device="cpu"), tmp_path / "first", tmp_path / "saved")
    local = hf.load(tmp_path / "second", "w8a8", subfolder="inner", device="cpu")
    assert_is(local, tmp_path / "second/inner", tmp_path / "saved")
    command = ["quantize", REPO, "--config", "w8a8", "--output", tmp_path / "out", "--device", "cpu"]
    assert not run(*command, "--revision", "next", "--subfolder", "inner")
    assert contents(tmp_path / "out") == contents(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "place", "error", "says"),
    [
        (REPO, {"revision": "nothing"}, FileNotFoundError, "RevisionNotFound"),
        (REPO, {"subfolder": "nothing"}, FileNotFoundError, "nothing is not a model"),
        (REPO, {"subfolder": "../other"}, ValueError, "inside the model"),
        (REPO, {"revision": 1}, TypeError, "revision must be a string"),
        (".", {"revision": "main"}, ValueError, "a folder, which has no revision"),
    ],
)
def test_a_wrong_revision_or_subfolder_is_named(hub, name, place, error, says):
    with pytest.raises(error, match=says):
        hf.load(name, **place)


def test_a_push_during_a_load_changes_none_of_its_files(hub, tmp_path):
    first, second = hub.refs["main"], hub.push(publish(tmp_path / "second", 2))
    hub.refs["main"] = first
    hub.on_request = lambda path: "/tree/" in path and hub.refs.update(main=second)
    assert_is(hf.load(REPO, "w8a8", device="cpu"), tmp_path / "first", tmp_path / "saved")
    assert hub.refs["main"] == second


def test_a_token_is_used_and_not_kept(hub, tmp_path):
    hub.token = "hf_notarealtoken"
    with pytest.raises(FileNotFoundError, match="your access"):
        hf.load(REPO)
    model = hf.load(REPO, "w8a8", token=hub.token, device="cpu")
    shutil.rmtree(tmp_path / "cache")
    assert_is(pickle.loads(pickle.dumps(model)), tmp_path / "first", tmp_path / "saved")
    written = [pickle.dumps(model), *filter(None, contents(tmp_path / "saved").values())]
    assert not any(hub.token.encode() in each for each in written)


def test_a_mirror_whose_api_is_ahead_of_its_files_serves_the_commit_that_it_holds(hub, tmp_path):
    hub.advertised = "0" * 40
    assert_is(hf.load(REPO, "w8a8", device="cpu"), tmp_path / "first", tmp_path / "saved")


@pytest.mark.parametrize("name", ["generation_config.json", "model-00002", "index.json"])
def test_a_load_fails_if_a_file_fails_to_download(hub, name):
    hub.failing = [name]
    with pytest.raises(OSError, match=f"fetch.*{name}"):
        hf.load(REPO)


def test_a_load_fails_if_the_file_list_fails_to_download(hub):
    hub.failing = ["/tree/"]
    with pytest.raises(OSError, match="the Hugging Face Hub cannot be reached"):
        hf.load(REPO)


@pytest.mark.parametrize("name", PREPROCESSOR_FILES)
def test_a_save_fails_until_each_tokenizer_file_has_downloaded(hub, tmp_path, name):
    hub.failing = [name]
    model = hf.load(REPO, "w8a8", device="cpu")
    with pytest.raises(OSError, match=f"cannot fetch {name}"):
        hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    hub.failing = ()
    hub.push(publish(tmp_path / "second", 2))
    assert_is(model, tmp_path / "first", tmp_path / "saved")


def test_a_tokenizer_does_not_load_without_its_template(hub):
    hub.failing = ["chat_template.jinja"]
    with pytest.raises(OSError, match=r"cannot fetch chat_template\.jinja"):
        load_tokenizer(hf.files.ModelFiles(REPO), None)


def test_what_was_loaded_once_needs_no_hub(hub, tmp_path):
    hf.load(REPO)
    hub.failing = ["/"]
    assert_is(hf.load(REPO, "w8a8", device="cpu"), tmp_path / "first", tmp_path / "saved")


def test_a_cache_without_the_file_list_is_not_assumed_complete(hub, tmp_path):
    for name in hub.commits[hub.refs["main"]]:
        if name == "config.json" or "safetensors" in name:
            huggingface_hub.hf_hub_download(REPO, name)
    hub.failing = ["/"]
    with pytest.raises(OSError, match=r"cannot fetch generation_config\.json"):
        hf.load(REPO)
    hub.failing = ["/api/"]
    huggingface_hub.hf_hub_download(REPO, "generation_config.json")
    model = hf.load(REPO, "w8a8", device="cpu")
    with pytest.raises(OSError, match="tokenizer=, as its files cannot be had"):
        hf.save(model, tmp_path / "saved")
    hf.save(model, tmp_path / "saved", tokenizer=Mock())


def test_a_model_that_we_did_not_load_gets_its_sources_files(hub, tmp_path):
    model = quantize_(AutoModelForCausalLM.from_pretrained(REPO), "w8a8")
    hub.push(publish(tmp_path / "second", 2))
    hf.save(model, tmp_path / "saved")
    assert all((tmp_path / "saved" / name).read_text() == f"{name} 1" for name in PREPROCESSOR_FILES)


def test_the_folder_may_have_the_models_name_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = hf.load(REPO, "w8a8", device="cpu")
    for _ in range(2):
        assert_is(model, tmp_path / "first", tmp_path / REPO)
