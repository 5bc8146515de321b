"""`infiniops serve`, in a process of its own on loopback, through the `openai` client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import peft
import pytest
import torch
import transformers
from test_cli import run
from tiny_mixtures import mixture
from tiny_models import SIZES, save
from tokenizers import Tokenizer, models, pre_tokenizers

from infiniops import hf

openai = pytest.importorskip("openai", reason="needs the serve extra")
model_manager = pytest.importorskip("infiniops.hf.serving.model_manager")

TEMPLATE = (
    "{% for each in messages %}{{ raise_exception('no system') if each.role == 'system' }}t2 {{ each.content }} "
    "{% endfor %}t3"
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
integration = pytest.mark.integration


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = save(tmp_path_factory.mktemp("model"), max_position_embeddings=2**20)
    vocabulary = {f"t{each}": each for each in range(SIZES["vocab_size"])}
    vocabulary["abcdef"] = len(vocabulary)  # `transformers` tokenizes this word to prepare for stop strings.
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="t1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


@contextmanager
def started(log, *arguments):
    command = [sys.executable, "-m", "infiniops", "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | OFFLINE, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def connect(process, log):
    deadline = time.monotonic() + 300
    while not (found := re.search(r"Serving .* at (http://127\.0\.0\.1:\d+/v1)\n", log.read_text())):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=found[1], api_key="unused", max_retries=0, timeout=120, http_client=direct)


@pytest.fixture(scope="module")
def client(folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with started(log, folder, "--config", "w4a16") as process, connect(process, log) as client:
        yield client


@pytest.fixture(scope="module")
def model(folder):
    return hf.load(folder, "w4a16", device="cpu")


def greedy(model, prompt):
    ids = torch.tensor([[int(word[1:]) for word in prompt.split()]])
    return [f"t{each}" for each in model.generate(input_ids=ids, max_new_tokens=12)[0, ids.numel() :].tolist()]


def chat(client, folder, text="t5 t17", **options):
    request = {"model": str(folder), "messages": [{"role": "user", "content": text}], "max_tokens": 12}
    return client.chat.completions.create(**request | options)


def words(completion):
    return completion.choices[0].message.content.split()


@integration
def test_a_mixture_of_experts_is_quantized_answers_and_is_served(folder, tmp_path, capsys):
    floats, saved = tmp_path / "float", tmp_path / "saved"
    mixture("mixtral").save_pretrained(floats)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(floats)
    assert run("quantize", floats, "--config", "w4a16", "--output", saved, "--device", "cpu") == 0
    wanted = greedy(hf.load(floats, "w4a16", device="cpu"), "t2 t5 t17 t3")
    assert run("generate", saved, "--prompt", "t5 t17", "--max-new-tokens", 12, "--device", "cpu") == 0
    assert " ".join(wanted) in capsys.readouterr().out
    with started(log := tmp_path / "log", saved) as process, connect(process, log) as client:
        assert words(chat(client, saved)) == wanted


@integration
@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_route_gives_the_quantized_models_greedy_text(client, folder, model):
    wanted = greedy(model, "t2 t5 t17 t3")
    assert wanted != greedy(hf.load(folder, device="cpu"), "t2 t5 t17 t3")
    assert words(chat(client, folder)) == words(chat(client, folder, [{"type": "text", "text": "t5 t17"}])) == wanted
    assert words(chat(client, folder, max_tokens=None, max_completion_tokens=3, temperature=0)) == wanted[:3]
    completion = client.completions.create(model=str(folder), prompt="t2 t5 t17 t3", max_tokens=12)
    assert completion.choices[0].text.split() == wanted
    response = client.responses.create(model=str(folder), input="t5 t17", max_output_tokens=12)
    assert response.output_text.split() == wanted


@integration
def test_a_stream_adds_up_to_the_same_text(client, folder, model):
    choices = [each for chunk in chat(client, folder, stream=True) for each in chunk.choices]
    assert "".join(each.delta.content or "" for each in choices).split() == greedy(model, "t2 t5 t17 t3")
    assert choices[-1].finish_reason == "length"


@integration
def test_requests_at_once_each_get_their_own_answer(client, folder, model):
    texts = [" ".join(f"t{each}" for each in range(10, 10 + length)) for length in range(1, 7)]
    with ThreadPoolExecutor(len(texts)) as pool:
        answers = list(pool.map(lambda text: words(chat(client, folder, text)), texts))
    assert answers == [greedy(model, f"t2 {text} t3") for text in texts]


@integration
def test_a_temperature_samples(client, folder, model):
    first, second = (words(chat(client, folder, temperature=2.0, seed=1)) for _ in range(2))
    assert first == second != greedy(model, "t2 t5 t17 t3")
    assert words(chat(client, folder, temperature=1e-40)) == greedy(model, "t2 t5 t17 t3")
    assert words(chat(client, folder, temperature=1, logit_bias={"7": 100})) == ["t7"] * 12
    narrowed = chat(client, folder, temperature=2.0, extra_body={"generation_config": '{"top_k": 1}'})
    assert words(narrowed) == greedy(model, "t2 t5 t17 t3")


@integration
def test_empty_stop_strings_and_biases_mean_none(client, folder, model):
    expected = greedy(model, "t2 t5 t17 t3")
    for options in ({"stop": []}, {"stop": ""}, {"stop": [""]}, {"logit_bias": {}}):
        assert words(chat(client, folder, **options)) == expected


@integration
@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_an_answer_ends_before_its_stop_string(client, folder, route, stream):
    def ask(**options):
        if route == "chat":
            answer = chat(client, folder, stream=stream, **options)
        else:
            answer = client.completions.create(
                model=str(folder), prompt="t2 t5 t17 t3", stream=stream, **{"max_tokens": 12} | options
            )
        choices = [each for chunk in (answer if stream else [answer]) for each in chunk.choices]
        if route == "chat":
            texts = [(each.delta if stream else each.message).content or "" for each in choices]
        else:
            texts = [each.text for each in choices]
        return "".join(texts), choices[-1].finish_reason

    whole, _ = ask()
    tokens = whole.split()
    for stop in (tokens[0], f"{tokens[3][1:]} {tokens[4][:2]}"):
        assert ask(stop=["abcdef", stop]) == (whole[: whole.index(stop)], "stop")
    assert ask(stop=tokens[0], max_tokens=1) == ("", "stop")
    assert ask(stop=[f"{tokens[2]} abcdef", f"{tokens[-1]} abcdef"]) == (whole, "length")


@integration
def test_a_penalty_of_zero_changes_nothing(client, folder, model):
    options = {"extra_body": {"generation_config": '{"repetition_penalty": 0.01}'}}
    repeating = words(chat(client, folder, **options))
    assert repeating != greedy(model, "t2 t5 t17 t3")
    assert words(chat(client, folder, frequency_penalty=0, presence_penalty=0, **options)) == repeating


@integration
@pytest.mark.filterwarnings("ignore:deprecated")
def test_bad_requests_are_refused_and_the_server_goes_on(client, folder, model, tmp_path):
    other = str(save(tmp_path))
    image = [{"type": "image_url", "image_url": {"url": str(tmp_path / "image.png")}}]
    for options, says in [
        ({"model": other}, "pinned to"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"content": "t5"}]}, "messages.0.role"),
        ({"messages": [{"role": "system", "content": "t5"}]}, "no system"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "text"),
        ({"text": image}, "only text.*image_url"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "many", "stream": True}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"tools": [3]}, "tools.0"),
        ({"n": 2}, "n: "),
        ({"frequency_penalty": 0.5}, "frequency_penalty: .*only 0"),
        ({"presence_penalty": -1}, "presence_penalty: .*only 0"),
        ({"extra_body": {"generation_config": json.dumps({"custom_generate": other})}}, "custom_generate"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "t5"}}}, "not chat_template"),
    ]:
        with pytest.raises(openai.BadRequestError, match=says):
            chat(client, folder, **options)
    for name, value in {"suffix": "t5", "logit_bias": {"7": 100}}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name}: .*does not support"):
            client.completions.create(model=str(folder), prompt="t5", **{name: value})
    with pytest.raises(openai.BadRequestError, match="only text"):
        client.responses.create(model=str(folder), input=[{"type": "input_image", "image_url": other}])
    with pytest.raises(openai.PermissionDeniedError, match="web pages"):
        chat(client, folder, extra_headers={"Origin": "null"})
    for route in ("load_model", "reset"):
        with pytest.raises(openai.NotFoundError):
            client.post(str(client.base_url).replace("v1/", route), body={"model": other}, cast_to=object)
    assert [each.id for each in client.models.list()] == [str(folder)]
    assert words(chat(client, folder)) == greedy(model, "t2 t5 t17 t3")


@integration
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_an_adapter_and_stops_cleanly_during_a_request(folder, model, tmp_path, stop):
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(hf.load(folder, device="cpu"), config).save_pretrained(tmp_path)
    wanted = greedy(hf.load(folder, "w4a16", adapter=tmp_path, device="cpu"), "t2 t5 t17 t3")
    assert wanted != greedy(model, "t2 t5 t17 t3")
    log = tmp_path / "log"
    with started(log, folder, "--config", "w4a16", "--adapter", tmp_path) as process, connect(process, log) as client:
        assert words(chat(client, folder)) == wanted
        with ThreadPoolExecutor(1) as pool, chat(client, folder, max_tokens=100_000, stream=True) as stream:
            next(stream)
            waiting = pool.submit(chat, client, folder, max_tokens=100_000)
            time.sleep(1)
            # A terminal sends Ctrl-C to every process of the group.
            (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
            assert process.wait(60) == 0, log.read_text()
            assert isinstance(waiting.exception(), openai.APIError)
    assert "Traceback" not in log.read_text()


@integration
def test_weights_that_do_not_load_get_one_sentence(folder, tmp_path):
    for path in folder.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    with started(log := tmp_path / "log", tmp_path) as process:
        assert process.wait(300) == 1
    assert re.fullmatch(r"Loading .*\ninfiniops: .* lacks model\.safetensors.*\n", log.read_text())


def test_a_text_stops_before_it_outruns_learned_positions(tmp_path):
    model = model_manager._load_and_warm_up(
        partial(hf.load, save(tmp_path, "gpt2", n_positions=8)), torch.device("cpu")
    )
    assert model.generate(torch.tensor([[5, 17]]), max_new_tokens=7).shape == (1, 9)
    with pytest.raises(ValueError, match="more than the model's 8 positions"):
        model.generate(torch.tensor([[5, 17]]), max_new_tokens=8)


def test_a_mistake_is_found_before_the_model_loads(folder, monkeypatch):
    assert "did you mean 'w4a16'" in run("serve", folder, "--port", 0, "--config", "w4a15")
    assert "is not a PEFT adapter" in run("serve", folder, "--port", 0, "--adapter", folder)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in run("serve", folder, "--port", taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.delitem(sys.modules, "infiniops.hf.serving")
    assert "`serve` extra" in run("serve", folder)
