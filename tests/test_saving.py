"""Saving as compressed-tensors: what we write is read by us, and by `transformers` with that package."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from packers import FORMATS, IDS, checkpoint, float_model
from safetensors.torch import load_file
from support import DEFAULT_DISPATCH, relative_error
from typer.testing import CliRunner

from infiniops import QuantizationConfig, W4Weight, hf, quantize_
from infiniops.cli import app
from infiniops.config import SCHEMES
from infiniops.nn import LinearW4, QuantizedLinear

CONFIGS = {scheme: QuantizationConfig(scheme) for scheme in SCHEMES} | {
    "symmetric": QuantizationConfig(group_size=32, symmetric=True),
    "rows": QuantizationConfig(group_size=-1),
    "head": QuantizationConfig("w8a8", ignore=()),
    "mixed": QuantizationConfig(kv_cache="int8", ignore=["lm_head", "o_proj"], overrides={"up_proj": "fp8"}),
}
UNPORTABLE = {"gptq-act-order": "act-order", "ct-int4-act-order": "act-order"}


def source(tmp_path, model_type="qwen2", **settings):
    """With biases, a tied head, and sizes that leave short last groups and blocks."""
    sizes = {"hidden_size": 192} | ({} if model_type == "gpt2" else {"intermediate_size": 300})
    float_model(model_type, **sizes, tie_word_embeddings=True, **settings).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def weights(model):
    return {name: each.dequantize().cpu() for name, each in model.named_modules() if isinstance(each, QuantizedLinear)}


def assert_round_trip(model, folder, **options):
    hf.save(model, folder, **options)
    loaded = hf.load(folder, device=model.device, dtype=model.dtype)
    torch.testing.assert_close(weights(loaded), weights(model), rtol=0, atol=0)
    assert relative_error(loaded(IDS.to(model.device)).logits, model(IDS.to(model.device)).logits.cpu()) < 1e-5
    return loaded


def assert_transformers_opens(model, folder, error):
    pytest.importorskip("compressed_tensors")
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        assert relative_error(opened(IDS).logits, model(IDS).logits) < error
    for name, weight in weights(model).items():  # The first forward pass decompresses them.
        assert torch.equal(opened.get_submodule(name).weight, weight)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@DEFAULT_DISPATCH
@pytest.mark.parametrize("name", CONFIGS)
def test_a_round_trip_changes_nothing(tmp_path, device, name):
    model = hf.load(source(tmp_path), CONFIGS[name], device=device)
    hf.generate(model, IDS, 2)  # It joins layers' weights in memory.
    loaded = assert_round_trip(model, tmp_path / "saved")
    assert loaded.infiniops_kv_cache == CONFIGS[name].kv_cache
    assert QuantizationConfig.load(tmp_path / "saved") == CONFIGS[name]
    assert [each.shape for each in loaded.state_dict().values()] == [each.shape for each in model.state_dict().values()]
    assert ("lm_head.weight" in load_file(tmp_path / "saved/model.safetensors")) == (name == "head")


@pytest.mark.parametrize(
    "config", [QuantizationConfig("w8a8", ignore=("lm_head", "down_proj")), QuantizationConfig(symmetric=True)]
)
def test_a_saved_model_takes_the_config_that_made_it(tmp_path, config):
    hf.save(hf.load(source(tmp_path), config, device="cpu"), tmp_path / "saved")
    hf.save(hf.load(tmp_path / "saved", config, device="cpu"), tmp_path / "again")
    assert QuantizationConfig.load(tmp_path / "again") == config
    keys = json.loads((tmp_path / "saved/config.json").read_text())
    del keys["quantization_config"]["infiniops_config"]
    (tmp_path / "saved/config.json").write_text(json.dumps(keys))
    assert weights(hf.load(tmp_path / "saved", config, device="cpu"))


def test_a_model_that_changed_since_is_described_by_its_layers(tmp_path):
    model = quantize_(float_model(intermediate_size=256), "w4a16")
    model.model.layers[0].mlp.down_proj = LinearW4(256, 128, bias=False, group_size=32)
    assert_round_trip(model, tmp_path)
    config = QuantizationConfig.load(tmp_path)
    assert (config.group_size, config.for_layer("model.layers.0.mlp.down_proj").group_size) == (128, 32)


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_opens_each_scheme(tmp_path, name):
    """It rounds activations in its own way, so only weight-only schemes give the very same logits."""
    model = hf.load(source(tmp_path), CONFIGS[name], device="cpu")
    hf.save(model, tmp_path / "saved")
    assert_transformers_opens(model, tmp_path / "saved", 1e-5 if name in ("w4a16", "symmetric", "rows") else 0.06)


@pytest.mark.parametrize("format", [format for format in FORMATS if format not in (*UNPORTABLE, "fbgemm")])
def test_other_formats_are_converted(tmp_path, format):
    checkpoint(tmp_path, format)
    model = hf.load(tmp_path, device="cpu")
    assert_round_trip(model, tmp_path / "saved")
    assert_transformers_opens(model, tmp_path / "saved", 0.06)


@pytest.mark.parametrize(("name", "says"), [*UNPORTABLE.items(), ("gpt2", "Conv1D"), ("mixtral", "experts")])
def test_what_only_we_read_is_written_only_on_request(tmp_path, name, says):
    if name in FORMATS:
        checkpoint(tmp_path / "source", name)
    model = hf.load(tmp_path / "source" if name in FORMATS else source(tmp_path, name), "w4a16", device="cpu")
    with pytest.raises(NotImplementedError, match=f"{says}.*portable=False"):
        hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    assert_round_trip(model, tmp_path / "saved", portable=False)


def test_the_command_line_can_ask_for_it_too(tmp_path):
    checkpoint(tmp_path, "gptq-act-order")
    command = ["quantize", str(tmp_path), "--output", str(tmp_path / "saved"), "--device", "cpu"]
    assert CliRunner().invoke(app, command).exit_code
    assert not CliRunner().invoke(app, [*command, "--no-portable"]).exit_code
    assert weights(hf.load(tmp_path / "saved", device="cpu"))


def test_what_the_format_cannot_hold_is_named(tmp_path):
    checkpoint(tmp_path, "fbgemm")
    model = hf.load(tmp_path, device="cpu")
    with pytest.raises(NotImplementedError, match=r"q_proj's activations \(activation_scale_ub\)"):
        hf.save(model, tmp_path / "saved")
    model, codes, g_idx = float_model(), torch.ones(128, 320).int(), (torch.arange(320) >= 5).int()
    uneven = W4Weight.from_codes(codes, torch.ones(128, 2), group_size=16, g_idx=g_idx)
    model.model.layers[0].mlp.down_proj = LinearW4.from_weight(uneven)
    with pytest.raises(NotImplementedError, match="down_proj's act-order groups of uneven sizes"):
        hf.save(model, tmp_path / "saved", portable=False)
    model.model.layers[0].mlp.down_proj = LinearW4(320, 128)
    with pytest.raises(ValueError, match=r"down_proj.bias is \[128\], but by the model's config is absent"):
        hf.save(model, tmp_path / "saved")


def test_a_model_that_we_did_not_load(tmp_path):
    model = float_model(tie_word_embeddings=True)
    assert_round_trip(model, tmp_path / "float")
    with pytest.raises(NotImplementedError, match=r"infiniops\.hf\.save"):
        quantize_(model, QuantizationConfig(ignore=())).save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")


def test_further_chat_templates_come_along_and_go_with_their_tokenizer(tmp_path):
    folder, template = source(tmp_path), "additional_chat_templates/tool_use.jinja"
    (folder / "tokenizer.json").write_text("a tokenizer")
    (folder / template).parent.mkdir()
    model = hf.load(folder, "w8a8", device="cpu")
    for text in ("first", "second"):
        (folder / template).write_text(text)
        hf.save(model, tmp_path / "saved")
        assert (tmp_path / "saved" / template).read_text() == text
    shutil.rmtree((folder / template).parent)
    hf.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved" / template).exists()


def test_the_tokenizer_and_generation_config_come_along(tmp_path):
    folder = source(tmp_path)
    (folder / "tokenizer.json").write_text("a tokenizer")
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 4], "temperature": 0.6}')
    model = hf.load(folder, "w8a8", device="cpu")
    assert assert_round_trip(model, tmp_path / "saved").generation_config.eos_token_id == [3, 4]
    assert (tmp_path / "saved/tokenizer.json").read_text() == "a tokenizer"
    shutil.rmtree(folder)
    with patch("infiniops.hf.files.cached_file", side_effect=OSError), pytest.warns(UserWarning, match="no tokenizer"):
        hf.save(model, tmp_path / "other")


def test_the_folder_may_have_the_models_name_on_the_hub(tmp_path, monkeypatch):
    (source(tmp_path) / "tokenizer.json").write_text("a tokenizer")
    on_hub = {path.name: path for path in (tmp_path / "source").iterdir()}
    monkeypatch.chdir(tmp_path)
    with patch("infiniops.hf.files.cached_file", lambda _, name, **options: on_hub.get(name)):
        hf.save(hf.load("someone/model", "w8a8", device="cpu"), "someone/model")
    assert (tmp_path / "someone/model/tokenizer.json").read_text() == "a tokenizer"


@pytest.fixture
def occupied(tmp_path):
    """A model, and a folder with another checkpoint and files of the user's."""
    folder = tmp_path / "saved"
    float_model().save_pretrained(folder, max_shard_size="300KB")
    (folder / "plots").mkdir()
    for name in ("notes.txt", "mine.safetensors", "plots/a.png", "quantize_config.json", "chat_template.jinja"):
        (folder / name).write_text(name)
    (source(tmp_path) / "tokenizer.json").write_text("{}")
    return hf.load(tmp_path / "source", "w4a16", device="cpu"), folder


def test_saving_replaces_a_checkpoint_and_nothing_else(occupied):
    assert_round_trip(*occupied)
    new = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert contents(occupied[1]).keys() == new | {"notes.txt", "mine.safetensors", "plots", "plots/a.png"}
    assert len({(occupied[1] / name).stat().st_mode for name in new}) == 1


@pytest.mark.parametrize(
    ("stem", "settings"), [("gptq_model-8bit--1g", {"bits": 8}), ("own", {"bits": 4, "model_file_base_name": "own"})]
)
def test_saving_replaces_autogptqs_weights(tmp_path, stem, settings):
    checkpoint(tmp_path, "gptq-old")
    (tmp_path / "model.safetensors").rename(tmp_path / f"{stem}.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    hf.save(float_model(), tmp_path)
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors"}


def test_a_failed_write_leaves_what_was_there(occupied):
    (model, folder), before = occupied, contents(occupied[1].parent)
    for target in (folder, folder.parent / "new/folder"):
        with patch("safetensors.torch.save_file", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
            hf.save(model, target)
        assert contents(folder.parent) == before


@pytest.mark.parametrize("failing", [0, 3, 9])
def test_a_failed_move_leaves_what_was_there(occupied, monkeypatch, failing):
    before, rename, calls = contents(occupied[1]), Path.rename, iter(range(100))

    def fail_once(path, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_once)
    with pytest.raises(KeyboardInterrupt):
        hf.save(*occupied)
    assert contents(occupied[1]) == before


def test_what_a_killed_save_left_is_kept_and_named(tmp_path):
    (tmp_path / ".saving-abc").mkdir()
    with pytest.warns(UserWarning, match="saving-abc is from a save that was killed"):
        hf.save(float_model(), tmp_path)
    assert (tmp_path / ".saving-abc").exists()


def test_the_folder_that_a_sources_weights_link_to_is_refused(tmp_path):
    shutil.copytree(source(tmp_path), tmp_path / "links", copy_function=os.symlink)
    with pytest.raises(ValueError, match="own source"):
        hf.save(hf.load(tmp_path / "links", "w8a8", device="cpu"), tmp_path / "source")


def test_a_folder_that_saving_would_harm_is_refused(tmp_path):
    model = hf.load(source(tmp_path), "w8a8", device="cpu")
    (tmp_path / "link").symlink_to(tmp_path / "source")
    (tmp_path / "config.json").write_text(json.dumps({"theme": "dark"}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="folder is an empty string"):
        hf.save(model, "")
    with pytest.raises(TypeError, match="tokenizer must be"):
        hf.save(model, tmp_path / "saved", tokenizer="source")
    for target, says in (("link", "own source"), (".", "not a model's"), ("config.json", "is a file")):
        with pytest.raises((OSError, ValueError), match=says):
            hf.save(model, tmp_path / target)
    assert contents(tmp_path) == before
