import io
import re
import sys
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from packers import float_model
from tokenizers import Tokenizer, models, pre_tokenizers

import infiniops
import infiniops.hf.tokenizer
from infiniops.cli import main
from infiniops.conformance import ConformanceError


def run(*arguments):
    """Run the command, and return its exit code or error message."""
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


def test_check_fails_an_operator_that_declines_every_case(capsys):
    with patch.object(
        sys.modules["infiniops.cli.check"], "check_case", side_effect=infiniops.BackendError("too small")
    ):
        assert run("check", "--backend", "cpu", "--operator", "linear_w4") == 1
    assert "0 of 200 passed, 200 declined (too small)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["generate", "./no/such/folder"], "'./no/such/folder' is not a folder here"),
        (["generate", "."], "has no config.json"),
        (["generate", ".", "--config", "w8a9"], "did you mean 'w8a8'"),
        (["generate", ".", "--config", "w8a8", "--device", "cuda:99"], "needs a GPU that is not there"),
        (["generate", ".", "--top-p", "2", "--temperature", "1"], "top_p must be"),
        (["generate", ".", "--device", "meta"], "holds no values"),
        (["generate", __file__], "is a file; a model is a folder"),
        (["generate", ""], "the model's name or folder is an empty string"),
        (["generate", ".", "--config", ""], "the config is an empty string"),
        (["quantize", ".", "--output", ""], "--output is an empty string"),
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
    float_model(max_position_embeddings=32, tie_word_embeddings=True).save_pretrained(tmp_path)
    words = Tokenizer(models.WordLevel({"word": 1}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return tmp_path


def generate(model, *arguments):
    return run("generate", model, "--prompt", "word", "--max-new-tokens", 2, "--device", "cpu", *arguments)


def quantize(model, output, *arguments):
    return run("quantize", model, "--output", output, "--config", "w8a8", "--device", "cpu", *arguments)


@pytest.fixture
def before_the_weights():
    with patch("infiniops.hf.files.ModelFiles.tensors", side_effect=AssertionError("the weights were fetched")):
        yield


def test_an_adapter_changes_the_answer_and_brings_its_tokenizer(model, capsys):
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    names = Tokenizer(models.WordLevel({f"t{each}": each for each in range(base.config.vocab_size)}, unk_token="t1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=names).save_pretrained(adapter := model / "adapter")
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=4096)
    peft.get_peft_model(base, config).save_pretrained(adapter)
    plain, adapted = (
        infiniops.hf.load(model, "w8a8", adapter=each, device="cpu").generate(torch.tensor([[1]]), max_new_tokens=2)
        for each in (None, adapter)
    )
    assert not torch.equal(plain, adapted)
    assert not generate(model, "--adapter", adapter)
    assert capsys.readouterr().out.startswith(names.decode(adapted[0, 1:].tolist()))


def test_a_folder_may_have_any_name(model, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("FORCE_COLOR", "1")  # The progress bar is drawn.
    monkeypatch.setattr(sys, "stdout", printed := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert not quantize(model, name := "~/my [/modèle]")
    assert not generate(name)
    assert rb"my [/mod\xe8le]" in printed.buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("chat_template.jinja", "{{ raise_exception('no system') }}", "chat template of .*no system"),
        ("tokenizer_config.json", "\ufeff{}", r"tokenizer_config\.json, which must be JSON .* no byte-order mark"),
        ("config.json", '{"model_type": "llama", "architectures": ["LlamaModel"]}', "does not generate text"),
        ("tokenizer.json", "{", r"tokenizer\.json, which must be JSON"),
        ("config.json", '{"model_type": "llama9"}', "does not know config.json's model_type, 'llama9'"),
    ],
)
def test_a_faulty_file_is_named(model, before_the_weights, name, content, says):
    (model / name).write_text(content, encoding="utf-8")
    assert re.search(says, generate(model))


def test_what_cannot_be_tokenized_is_named(model, before_the_weights):
    assert "not text in the locale's encoding" in generate(model, "--prompt", "caf\udce9")
    assert "the prompt has no tokens" in generate(model, "--prompt", "")
    for path in model.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in generate(model)


def test_a_warning_is_one_line_and_a_tied_head_is_counted_once(model, capsys):
    (model / "mine.yaml").write_text("ignore: lm_haed")
    assert not generate(model, "--config", model / "mine.yaml")
    printed = capsys.readouterr()
    assert printed.err.endswith("warning: hf.load: the ignored pattern 'lm_haed' matches no module of the model\n")
    assert f"weights {(model / 'model.safetensors').stat().st_size / 1e6:.1f} MB before" in printed.out


def test_a_models_config_may_start_with_a_byte_order_mark(model):
    (model / "config.json").write_text((model / "config.json").read_text(), encoding="utf-8-sig")
    assert not generate(model)


@pytest.mark.parametrize(
    ("piped", "prompt"),
    [
        ("Why?\nTell me.\n", "Why?\nTell me."),
        ("\ufeffWhy?\r\nTell me.\r\n", "Why?\nTell me."),
        ("", "What is the capital of France?"),
    ],
)
def test_a_piped_prompt_is_the_one_answered(model, monkeypatch, piped, prompt):
    monkeypatch.setattr(sys, "stdin", io.StringIO(piped, newline=""))
    with patch.object(infiniops.hf.tokenizer, "encode_prompt", wraps=infiniops.hf.tokenizer.encode_prompt) as encode:
        assert not run("generate", model, "--max-new-tokens", 2, "--device", "cpu")
    assert encode.call_args.args[1] == prompt


@pytest.mark.parametrize(
    ("settings", "loop"),
    [
        ('{"repetition_penalty": 1.1}', "InfiniOps' fast path"),
        ('{"num_beams": 2}', "transformers' model.generate, because of beam search"),
    ],
)
def test_generate_says_which_loop_ran(model, capsys, settings, loop):
    (model / "generation_config.json").write_text(settings)
    assert not generate(model)
    assert f"\nDecoding loop: {loop}\n2 tokens at " in capsys.readouterr().out


def test_a_blank_piped_prompt_is_named(model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    assert "piped in is blank" in run("generate", model, "--device", "cpu")


def test_a_stop_id_in_quotes_is_named(model):
    (model / "generation_config.json").write_text('{"eos_token_id": "3"}')
    assert "generation_config.eos_token_id must be integers, got '3'" in generate(model)


@pytest.mark.parametrize(("words", "new"), [(40, 100), (30, 3)])
def test_a_prompt_past_the_context_is_refused_with_the_sizes(model, before_the_weights, capsys, words, new):
    sentence = generate(model, "--prompt", "word " * words, "--max-new-tokens", new)
    assert f"take {words + new} positions, but LlamaForCausalLM has 32" in sentence
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("command", [["generate", "--max-new-tokens", 2], ["quantize", "--output", "out"]])
def test_a_gpu_out_of_memory_gets_one_sentence_with_the_sizes(model, monkeypatch, command):
    error = torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 79.11 GiB of which 512.00 KiB "
        "is free. Including non-PyTorch memory, this process has 79.10 GiB memory in use."
    )
    monkeypatch.chdir(model)
    with patch.object(infiniops.W4Weight, "quantize_checked", side_effect=error):
        assert run(*command, model, "--config", "w4a16", "--device", "cpu") == (
            "infiniops: the GPU is out of memory: 1.50 GiB more was needed, with 512.00 KiB of its 79.11 GiB free; "
            "try a smaller model, scheme or size, or --device cpu"
        )


@pytest.mark.gpu
def test_the_sizes_are_found_in_pytorchs_own_message():
    with patch("infiniops.cli.app", lambda prog_name: torch.empty(2**40, dtype=torch.uint8, device="cuda")):
        assert "out of memory: 1024.00 GiB more was needed, with " in run()
