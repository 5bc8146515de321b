"""Times vLLM with the plug-in and without it, on well-known models' shapes with random weights.

    python scripts/benchmark_vllm.py [--attention] [w4a16] [fp8] [qwen3-30b-a3b] [gpt-oss-20b]

The first two are Llama-3-8B's shape, and the default. Qwen3-30B-A3B has 4-bit weights, and gpt-oss-20b MXFP4 experts.
`--attention` adds an engine that has the plug-in and vLLM's attention.

All the engines share one GPU, and as many models as fit make a round. A round is timed once all its engines have
started. A model's engines take turns, so that a change in the card's clocks costs all alike. A rate is new tokens over
the time of the whole call, the prompt included. A step's time on the GPU leaves out the waits for the host.
"""

import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from benchmark_generation import GPT_OSS_20B, LLAMA_3_8B, QWEN3_30B_A3B

ENVIRONMENT = {
    # These keep vLLM on loopback, and stop its usage reports.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    # Neither of these two libraries serves these models' layers, and both would need nvcc.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",  # An engine waits for the rounds before its own.
}


def compressed(stored_as: str, **group: dict[str, Any]) -> dict[str, Any]:
    settings = {"quant_method": "compressed-tensors", "format": stored_as, "quantization_status": "compressed"}
    groups = {"linear": {"targets": ["Linear"], **group}}
    return {**settings, "config_groups": groups, "ignore": ["lm_head", "re:.*mlp.gate$"]}


_FP8 = {"type": "float", "num_bits": 8}
_W4A16 = compressed("pack-quantized", weights={"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128})
_W8A8 = compressed(
    "float-quantized",
    weights=_FP8 | {"strategy": "channel"},
    input_activations=_FP8 | {"strategy": "token", "dynamic": True},
)
MODELS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "w4a16": ("LlamaForCausalLM", LLAMA_3_8B, _W4A16),
    "fp8": ("LlamaForCausalLM", LLAMA_3_8B, _W8A8),
    "qwen3-30b-a3b": ("Qwen3MoeForCausalLM", QWEN3_30B_A3B, _W4A16),
    "gpt-oss-20b": (
        "GptOssForCausalLM",
        GPT_OSS_20B,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    ),
}
"""Each is an architecture, its config and its quantization settings."""
GIGABYTES, SPARE_GIGABYTES = {"w4a16": 10, "fp8": 13, "qwen3-30b-a3b": 21, "gpt-oss-20b": 19}, 18
"""An engine needs about this much. The spare memory is for repacking, and for the waiting engines."""
ENGINES = {"vLLM": (False, None), "the plug-in": (True, None), "with vLLM's attention": (True, "FLASH_ATTN")}
"""Each has whether the plug-in is on, and the attention backend that it asks for."""
CASES = ((1, 128, 128), (16, 128, 128), (64, 128, 128), (1, 128, 1), (1, 4096, 1))
"""Each is a batch, a prompt's length and a number of new tokens."""

_engine: Any = None


def write_config(model: str, folder: Path) -> None:
    """Its engines load no weights until the file `wait` is gone."""
    architecture, config, settings = MODELS[model]
    config.update({"architectures": [architecture], "quantization_config": settings})
    config.save_pretrained(folder)
    (folder / "wait").touch()


def start(folder: Path, plug_in: bool, attention: str | None) -> None:
    """Start this process's engine, and build every kernel that the cases need."""
    global _engine
    os.environ.update(ENVIRONMENT, INFINIOPS_VLLM=str(int(plug_in)))
    from vllm import LLM

    _engine = LLM(
        str(folder),
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        worker_extension_cls="vllm_worker.Extension",
        attention_backend=attention,
        enable_prefix_caching=False,
        max_model_len=4352,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        gpu_memory_utilization=0.03,  # This is only the share that must be free at the start.
        kv_cache_memory_bytes=int(2.5e9),
        compilation_config={"cudagraph_capture_sizes": [1, 16, 64, 128]},
    )
    for batch, length, _ in CASES:
        time_call(batch, length, 2)


def time_call(batch: int, length: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(100, 40000, (batch, length)).tolist()]
    greedy = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
    before = time.perf_counter()
    _engine.generate(prompts, greedy, use_tqdm=False)
    return time.perf_counter() - before


def time_step_on_gpu(batch: int, length: int, steps: int = 32) -> float:
    seconds = []
    for new_tokens in (1, 1 + steps):
        _engine.collective_rpc("start_tracing")
        time_call(batch, length, new_tokens)
        seconds += _engine.collective_rpc("gpu_seconds")
    return (seconds[1] - seconds[0]) / steps


def stop() -> None:
    if _engine is not None:
        _engine.llm_engine.engine_core.shutdown()


def report(model: str, engines: dict[str, ProcessPoolExecutor]) -> None:
    def run(function: Callable[..., float], *arguments: int) -> list[float]:
        return [engine.submit(function, *arguments).result() for engine in engines.values()]

    def show(title: str, seconds: list[float], figure: Callable[[float], str]) -> None:
        columns = zip(engines, seconds, strict=True)
        figures = (f"{name} {figure(each)} ({seconds[0] / each:.3f}x)" for name, each in columns)
        print(f"{model}, {title}: {', '.join(figures)}", flush=True)

    for batch, length, new_tokens in CASES:
        turns = [run(time_call, batch, length, new_tokens) for _ in range(12 if new_tokens == 1 else 4)]
        medians = [*map(statistics.median, zip(*turns[1:], strict=True))]
        if new_tokens == 1:
            show(f"ms to the first token after {length}", medians, lambda each: f"{1e3 * each:.1f}")
        else:
            per_token = [each / (batch * new_tokens) for each in medians]
            show(f"tokens/s at batch {batch}", per_token, lambda each: f"{1 / each:.0f}")
    # Tracing comes last, as it slows every later launch.
    for batch, length, _ in CASES[:3]:
        show(f"GPU ms a step at batch {batch}", run(time_step_on_gpu, batch, length), lambda each: f"{1e3 * each:.3f}")


def rounds(models: list[str], engines: int) -> list[list[str]]:
    """Put each model, from the largest down, in the first round that has room."""
    room = (torch.cuda.get_device_properties(0).total_memory / 1e9 - SPARE_GIGABYTES) / engines
    found: list[list[str]] = [[] for _ in models]
    for model in sorted(models, key=GIGABYTES.__getitem__, reverse=True):
        with_room = (each for each in found if not each or sum(GIGABYTES[name] for name in (*each, model)) <= room)
        next(with_room).append(model)
    return [each for each in found if each]


def main(models: list[str], names: list[str], root: Path) -> list[str]:
    """Time the models on the engines of these names, and return the models that failed."""
    engines, starts, failed = {}, {}, []
    for model in models:
        write_config(model, root / model)
        engines[model] = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in names}
        starts[model] = [engines[model][name].submit(start, root / model, *ENGINES[name]) for name in names]
    for together in rounds(models, len(names)):
        for model in together:
            (root / model / "wait").unlink()
        wait(started for model in together for started in starts[model])
        for model in together:
            try:
                for started in starts[model]:
                    started.result()
                report(model, engines[model])
            except Exception:  # The other models go on.
                print(f"{model} failed:\n{traceback.format_exc()}", flush=True)
                failed.append(model)
        finished = [engine for model in together for engine in engines[model].values()]
        for engine in finished:
            with suppress(BrokenExecutor):
                engine.submit(stop)
        for engine in finished:
            engine.shutdown()
    return failed


if __name__ == "__main__":
    if set(sys.argv[1:]) - {*MODELS, "--attention"}:
        sys.exit(__doc__)
    chosen = [name for name in MODELS if name in sys.argv] or ["w4a16", "fp8"]
    with tempfile.TemporaryDirectory() as temporary:
        if failures := main(chosen, [*ENGINES][: 3 if "--attention" in sys.argv else 2], Path(temporary)):
            sys.exit(f"These failed: {', '.join(failures)}")
