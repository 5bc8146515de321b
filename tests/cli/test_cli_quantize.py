"""`infiniops quantize`."""

import re
import shutil
import signal
from unittest.mock import patch

import pytest
import torch
from cli import test_cli
from cli.test_cli import quantize, run
from packers import float_model
from round_trips import weights

import infiniops

model, before_the_weights = test_cli.model, test_cli.before_the_weights


def test_quantize_writes_a_checkpoint_in_the_models_dtype(tmp_path):
    float_model().bfloat16().save_pretrained(tmp_path)
    command = ["quantize", tmp_path, "--output", tmp_path / "out", "--device", "cpu"]
    assert "--config" in run(*command)
    assert run(*command, "--config", "w4a16") == 0
    assert infiniops.QuantizationConfig.load(tmp_path / "out").scheme == "w4a16"
    assert infiniops.hf.load(tmp_path / "out", device="cpu", dtype="auto").dtype == torch.bfloat16


def test_a_bad_output_is_refused_at_once(model, before_the_weights, monkeypatch):
    monkeypatch.setenv("HOME", str(model))
    assert "own source" in quantize("~", model)
    assert f"cannot write to {model}/config.json/out: Not a directory" in quantize(model, model / "config.json/out")


def test_another_models_files_are_refused_at_once(model, before_the_weights, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    for name in ("adapter_config.json", "chat_template.jinja"):
        (other / name).write_text(name)
    assert "(adapter_config.json, chat_template.jinja)" in quantize(model, other)
    assert {path.name: path.read_text() for path in other.iterdir()} == {
        name: name for name in ("adapter_config.json", "chat_template.jinja")
    }


def test_what_would_not_be_portable_is_refused_at_once(model, before_the_weights):
    (model / "mixed.yaml").write_text("overrides: {v_proj: fp8}")
    assert "vLLM joins" in run("quantize", model, "--config", model / "mixed.yaml", "--output", model / "out")


def test_a_float_model_is_replaced_only_on_request(model, tmp_path_factory):
    other = shutil.copytree(model, tmp_path_factory.mktemp("other"), dirs_exist_ok=True)
    assert "--overwrite" in quantize(model, other)
    assert (other / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    assert not quantize(model, other, "--overwrite")
    assert not quantize(model, other)


def test_a_terminated_save_leaves_nothing(model):
    with patch("infiniops.hf.saving.save_model.save_torch_state_dict", lambda *_: signal.raise_signal(signal.SIGTERM)):
        assert quantize(model, model / "out") == 130
    assert not (model / "out").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def printed_divergence(capsys):
    return float(re.search(r"KL divergence from the float model: (\S+) nats", capsys.readouterr().out)[1])


def test_measure_prints_the_divergence_on_the_language_reference(model, capsys):
    assert not quantize(model, model / "out", "--config", "mxfp4", "--measure")
    ids = torch.ones(1, 32, dtype=torch.int64)  # The tokenizer has one word.
    exact, got = (infiniops.hf.load(each, device="cpu")(ids).logits.log_softmax(-1) for each in (model, model / "out"))
    assert printed_divergence(capsys) == pytest.approx(float((exact.exp() * (exact - got)).sum(-1).mean()), abs=1e-4)


def test_calibrate_gives_what_load_gives_and_lowers_the_divergence(model, capsys):
    (file := model / "texts.jsonl").write_text('{"text": "word word word"}\n')
    assert not quantize(model, model / "out", "--config", "w4a16", "--measure")
    rounded = printed_divergence(capsys)
    assert not quantize(model, model / "out", "--config", "w4a16", "--calibrate", "--calibration-file", file)
    assert printed_divergence(capsys) < rounded
    assert not quantize(
        model, model / "out", "--config", "w4a16", "--calibrate", "--calibration-tokens", 8, "--seed", 3
    )
    expected = weights(
        infiniops.hf.load(model, "w4a16", device="cpu", calibration="self", calibration_tokens=8, seed=3)
    )
    saved = weights(infiniops.hf.load(model / "out", device="cpu"))
    assert all(torch.equal(saved[name], each) for name, each in expected.items())


def test_a_mistake_in_calibration_is_refused_at_once(model, before_the_weights):
    assert "4-bit schemes" in quantize(model, model / "out", "--calibrate")
    assert "missing.txt" in quantize(model, model / "out", "--calibration-file", model / "missing.txt")
    assert "no calibration" in quantize(model, model / "out", "--calibration-tokens", 5)
