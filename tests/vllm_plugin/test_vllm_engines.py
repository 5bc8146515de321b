"""Whole vLLM engines on a GPU, with and without the plug-in. They all start together, so do not use xdist here.

INFINIOPS_TEST_CHECKPOINTS may name a folder that holds more tiny checkpoints, each in a folder of its own.
"""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers
import vllm_long_prompts
from tokenizers import Tokenizer, models
from vllm_checkpoints import OLD, SAVED, write_checkpoint, write_saved
from vllm_engines import ARGUMENTS, ENVIRONMENT, FORCED, PROMPTS, STEPS, kill, pool, run_engine
from vllm_mixtures import part_near_ties, write_mixture

from infiniops import hf

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

MADE = ["awq", "gptq", "ct-int4", "ct-int8", "ct-int8-static-asymmetric", "ct-fp8", "fp8-tensor", "ct-fp8-static"]
MADE += ["fp8-block"] + ["gptq-act-order"] * OLD
MIXTURES = {f"experts-{format}": format for format in ("ct-int4-symmetric", "fp8-block", "gpt-oss")}
# As in the released gpt-oss, a layer with a window of 128 precedes a full one, and eight heads share a KV head.
GPT_OSS = {"num_hidden_layers": 2, "sliding_window": 128, "num_attention_heads": 8, "num_key_value_heads": 1}
SEQUENCES = [prompt + [FORCED] * (STEPS - 1) for prompt in PROMPTS]
SERVED, PATIENCE = "ct-int4", 900

GEMMS = {f"infiniops::{op}" for op in ("linear", "linear_w4", "linear_w8a8i8", "linear_fp8", "scaled_mm")}


def more_checkpoints():
    """vLLM itself refuses GPTQ with zero points."""
    found = {}
    if root := os.environ.get("INFINIOPS_TEST_CHECKPOINTS"):
        for path in sorted(Path(root).glob("*/config.json")):
            settings = json.loads(path.read_text())["quantization_config"]
            if settings["quant_method"] != "gptq" or settings["sym"]:
                found[f"more-{path.parent.name}"] = path.parent.resolve()
    return found


MORE = more_checkpoints()


def write(folder, name):
    if name in MIXTURES:
        floats = write_mixture(folder, MIXTURES[name], **GPT_OSS if "gpt-oss" in name else {})
        part_near_ties(folder, floats, SEQUENCES, STEPS)
        torch.save(logprobs_of(floats), folder / "exact.logprobs")
    elif name in SAVED:
        write_saved(folder, name)
    elif name in MORE:  # vLLM would read every safetensors file in the folder as weights.
        folder.mkdir()
        for path in (*MORE[name].glob("*.json"), *MORE[name].glob("model*.safetensors")):
            (folder / path.name).symlink_to(path)
    else:
        write_checkpoint(folder, name)


class Engines:
    """All engines share one compile cache, where a graph that was built for the other side would show."""

    def __init__(self, root):
        self.root, self.runs, self.waiters = root, {}, ThreadPoolExecutor(256)
        workers, cache = max(1, min(os.cpu_count() // 3, 6)), root / "cache"
        self.pools = {plugin: pool(workers, plugin, cache) for plugin in (True, False)}
        self.fresh_pools = {plugin: pool(workers, plugin, cache, max_tasks_per_child=1) for plugin in (True, False)}

    def start(self, name, compiled):
        if not (self.root / name).exists():
            write(self.root / name, name)
        for plugin, workers in self.pools.items():
            job = run_engine, self.root / name, compiled, self.log(name, compiled, plugin)
            self.runs[name, compiled, plugin] = self.waiters.submit(self._finish, workers.submit(*job), job, plugin)

    def log(self, name, compiled, plugin):
        return self.root / f"{name}-{'compiled' if compiled else 'eager'}-{'ours' if plugin else 'vllm'}.log"

    def stop(self):
        for each in (*self.fresh_pools.values(), *self.pools.values()):
            workers = list(each._processes)
            each.shutdown(wait=False, cancel_futures=True)
            kill(workers)
        self.waiters.shutdown(wait=False)

    def _finish(self, run, job, plugin):
        try:
            return run.result(PATIENCE)
        except RuntimeError as error:  # A CUDA error outlives its engine, so a failure counts only in a new process.
            again = self.fresh_pools[plugin].submit(*job)
            print(f"Trying again in a new process: {job[-1].stem}, after {error}")
            return again.result(PATIENCE)


@pytest.fixture(scope="module", autouse=True)
def server(request, tmp_path_factory):
    """It starts with the engines if its test is selected, and yields its process, address, model and log."""
    if not any("vllm_serve" in item.name for item in request.session.items):
        yield None
        return
    folder = tmp_path_factory.mktemp("served")
    write_checkpoint(folder, SERVED)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(96)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ARGUMENTS.items() if not isinstance(value, bool)]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    environment = os.environ | ENVIRONMENT | {"INFINIOPS_VLLM": "1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    with (log := folder / "serve.log").open("w") as file:
        process = subprocess.Popen([*command, *flags], env=environment, stdout=file, stderr=subprocess.STDOUT)
    yield process, f"http://127.0.0.1:{port}", folder, log
    kill([process.pid])
    process.wait()


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    engines = Engines(tmp_path_factory.mktemp("engines"))
    request.addfinalizer(engines.stop)
    for item in request.session.items:
        if item.module is request.module and "engines" in item.fixturenames:
            engines.start(item.callspec.params["name"], "compiled" in item.originalname)
    return engines


def exact_logprobs(folder):
    """Run the model in float32 on dequantized weights, with activations that are not quantized."""
    if (folder / "exact.logprobs").exists():
        return torch.load(folder / "exact.logprobs")
    model = hf.load(folder, device="cpu", dtype=torch.float32)
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "dequantize") and hasattr(layer, "in_features"):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            plain.weight.data = layer.dequantize()
            plain.bias = None if layer.bias is None else torch.nn.Parameter(layer.bias.float())
            model.set_submodule(name, plain)
    return logprobs_of(model)


@torch.no_grad()
def logprobs_of(model):
    return torch.cat([model(torch.tensor([each])).logits[0, -STEPS:] for each in SEQUENCES]).log_softmax(1)


def assert_within_the_schemes_error(engines, name, compiled):
    """The scheme's error is that of vLLM's own kernels, measured against the exact model."""
    exact = exact_logprobs(engines.root / name)
    (ours, ran), (theirs, ran_without) = (engines.runs[name, compiled, plugin].result() for plugin in (True, False))
    ours, theirs, spread = torch.tensor(ours), torch.tensor(theirs), (exact - exact.mean(1, keepdim=True)).norm()
    our_error, their_error, apart = (
        float((first - second).norm() / spread) for first, second in ((ours, exact), (theirs, exact), (ours, theirs))
    )
    print(f"\nerrors of {name}, {compiled=}: ours {our_error:.4f}, vLLM's {their_error:.4f}, apart {apart:.4f}")
    log = engines.log(name, compiled, True).read_text()
    if name == "saved-w4a8-symmetric" and torch.cuda.get_device_capability() == (9, 0):
        # vLLM takes it for its scheme with fp8 activations.
        assert not ran & GEMMS and "(4 on CutlassW4A8LinearKernel)" in log
    elif name in MIXTURES:
        assert {"infiniops::route", "infiniops::moe"} <= ran
        assert f"{2 if 'gpt-oss' in name else 1} on InfiniOpsMoEKernel" in log
    else:
        assert ran & GEMMS
        assert "and vLLM runs 0 layers" in log
    assert not ran_without
    assert their_error < 0.2, f"by prompt and step: {(theirs - exact).norm(dim=1) / spread * len(exact) ** 0.5}"
    assert our_error <= 1.5 * their_error + 0.003
    assert apart <= 2 * their_error + 0.003


@pytest.mark.parametrize("name", [*MADE, *SAVED, *MORE, "experts-ct-int4-symmetric"])
def test_log_probabilities_are_vllms_when_eager(engines, name):
    assert_within_the_schemes_error(engines, name, compiled=False)


def test_vllm_serve_answers_a_request(server):
    process, address, folder, log = server
    body = {"prompt": PROMPTS[0], "max_tokens": STEPS, "temperature": 0, "logprobs": 1, "logit_bias": {FORCED: 100}}
    request = Request(f"{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    for _ in range(PATIENCE):
        if "Application startup complete" in log.read_text() or process.poll() is not None:
            break
        time.sleep(1)
    assert "InfiniOps runs 4 layers (4 on InfiniOpsW4LinearKernel)" in log.read_text(), log.read_text()[-4000:]
    assert process.poll() is None, log.read_text()[-4000:]
    with build_opener(ProxyHandler({})).open(request, timeout=300) as response:
        [choice] = json.load(response)["choices"]
    assert choice["text"].split() == [f"w{FORCED}"] * STEPS
    expected = exact_logprobs(folder)[:STEPS, FORCED].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", [*MORE, *MADE, *MIXTURES])
def test_log_probabilities_are_vllms_when_compiled(engines, name):
    assert_within_the_schemes_error(engines, name, compiled=True)


@pytest.fixture(scope="module")
def long_runs(request, tmp_path_factory):
    """The selected engines start together, each in a process of its own."""
    root, runs = tmp_path_factory.mktemp("long"), {}
    items = [item for item in request.session.items if "long_runs" in item.fixturenames]
    workers = pool(len(items), True, root / "cache")
    for name in (item.callspec.params["name"] for item in items):
        model, log = vllm_long_prompts.write(root / name, name), root / f"{name}.log"
        runs[name] = workers.submit(vllm_long_prompts.run_engine, root / name, name, log), model, log
    yield runs
    processes = list(workers._processes)
    workers.shutdown(wait=False, cancel_futures=True)
    kill(processes)


@pytest.mark.parametrize("name", vllm_long_prompts.ENGINES)
def test_our_attention_gives_the_exact_log_probabilities_of_long_prompts(long_runs, name):
    run, model, log = long_runs[name]
    try:
        outcome = run.result(PATIENCE)
    except Exception as error:
        pytest.fail(f"{error}\nThe log ends:\n{log.read_text()[-2000:]}", pytrace=False)
    vllm_long_prompts.assert_right(name, model, outcome, log.read_text())
