import sys
from unittest.mock import patch

import pytest
import torch
import transformers
from packers import float_model
from tokenizers import Tokenizer, models, pre_tokenizers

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


@pytest.fixture
def model(tmp_path):
    """A folder whose model has 32 positions, and a token for each word."""
    float_model(max_position_embeddings=32).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({"word": 1}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


def test_a_models_config_may_start_with_a_byte_order_mark(model):
    (model / "config.json").write_text((model / "config.json").read_text(), encoding="utf-8-sig")
    assert not run("generate", model, "--prompt", "word", "--max-new-tokens", 2, "--device", "cpu")


def test_a_stop_id_in_quotes_is_named(model):
    (model / "generation_config.json").write_text('{"eos_token_id": "3"}')
    sentence = run("generate", model, "--prompt", "word", "--max-new-tokens", 2, "--device", "cpu")
    assert "generation_config.eos_token_id must be integers, got '3'" in sentence


@pytest.mark.parametrize(("words", "new"), [(40, 1), (30, 3)])
def test_a_prompt_past_the_context_is_refused_with_the_sizes(model, capsys, words, new):
    sentence = run("generate", model, "--prompt", "word " * words, "--max-new-tokens", new, "--device", "cpu")
    assert f"take {words + new} positions, but LlamaForCausalLM has 32" in sentence
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("command", [["generate"], ["quantize", "--output", "out"]])
def test_a_gpu_out_of_memory_gets_one_sentence_with_the_sizes(model, monkeypatch, command):
    error = torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 79.11 GiB of which 512.00 KiB "
        "is free. Including non-PyTorch memory, this process has 79.10 GiB memory in use."
    )
    monkeypatch.chdir(model)
    with patch.object(infiniops.W4Weight, "quantize", side_effect=error):
        assert run(*command, model, "--config", "w4a16", "--device", "cpu") == (
            "infiniops: the GPU is out of memory: 1.50 GiB more was needed, with 512.00 KiB of its 79.11 GiB free; "
            "try a smaller model, scheme or size, or --device cpu"
        )


@pytest.mark.gpu
def test_the_sizes_are_found_in_pytorchs_own_message():
    with patch("infiniops.cli.app", lambda prog_name: torch.empty(2**40, dtype=torch.uint8, device="cuda")):
        assert "out of memory: 1024.00 GiB more was needed, with " in run()
