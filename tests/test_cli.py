import sys
from unittest.mock import patch

import pytest
import torch
from packers import float_model

import infiniops
from infiniops.cli import main
from infiniops.conformance import ConformanceError


def run(*arguments):
    """The exit code, or the sentence that stands in its place."""
    with patch.object(sys, "argv", ["infiniops", *map(str, arguments)]), pytest.raises(SystemExit) as exited:
        main()
    return exited.value.code


def test_info_lists_each_backend_or_why_not(capsys):
    assert run("info") == 0
    printed = capsys.readouterr().out
    assert "reference  yes: quantize_int8" in printed
    assert "cupy       no: runs only on an NVIDIA GPU" in printed


def test_check_runs_one_case(capsys):
    assert run("check", "--backend", "cpu", "--operator", "linear_w4", "--seed", 3) == 0
    assert capsys.readouterr().out == "cpu on cpu: linear_w4: 1 of 1 passed\n"


def test_check_fails_with_the_report(capsys):
    with patch.object(sys.modules["infiniops.cli.check"], "check_case", side_effect=ConformanceError("the report")):
        assert run("check", "--backend", "cpu", "--seed", 0) == 1
    assert "the report" in capsys.readouterr().out


def test_quantize_writes_a_checkpoint_in_the_models_dtype(tmp_path):
    float_model().bfloat16().save_pretrained(tmp_path)
    command = ["quantize", tmp_path, "--output", tmp_path / "out", "--device", "cpu"]
    assert "--config" in run(*command)
    assert run(*command, "--config", "w4a16") == 0
    assert infiniops.QuantizationConfig.load(tmp_path / "out").scheme == "w4a16"
    assert infiniops.hf.load(tmp_path / "out", device="cpu", dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["generate", "./no/such/folder"], "'./no/such/folder' is not a folder here"),
        (["generate", "."], "has no config.json"),
        (["generate", ".", "--config", "w8a9"], "did you mean 'w8a8'"),
        (["generate", ".", "--config", "w8a8", "--device", "cuda:99"], "needs a GPU that is not there"),
        (["quantize", ".", "--config", "w8a8", "--output", "."], "own source"),
        (["check", "--backend", "cupy", "--device", "cpu"], "only on an NVIDIA GPU"),
        (["check", "--operator", "linear_w5"], "did you mean 'linear_w4'"),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, says):
    sentence = run(*arguments)
    assert says in sentence
    assert "\n" not in sentence


def test_a_missing_extra_gets_one_sentence(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "infiniops.hf", raising=False)
    monkeypatch.delitem(vars(infiniops), "hf", raising=False)
    assert "`hf` extra" in run("generate", ".")
