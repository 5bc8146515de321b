"""Times whole models through `infiniops.hf`.

    python scripts/benchmark_generation.py cpu [SCHEME ...]    SmolLM2-135M beside float32 `transformers`
    python scripts/benchmark_generation.py gpu [SCHEME ...]    Llama-3-8B's shape with random weights

A rate is new tokens over the time of the whole call, the prompt included. Times are medians after one warm-up call.
The first call's time to its first token includes building any kernels that are not cached.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from infiniops import hf, quantize_

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3_8B = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)


def report_rates(contenders: dict[str, Callable[[Tensor], Tensor]], prompt: Tensor) -> None:
    """The contenders take turns, so that a busy moment on the machine costs them all alike."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(6):
        for name, generate in contenders.items():
            start = time.perf_counter()
            tokens = generate(prompt).cpu().shape[1] - prompt.shape[1]
            rates[name].append(tokens / (time.perf_counter() - start))
    for name, (first, *rest) in rates.items():
        print(f"{name}: {statistics.median(rest):.1f} tokens/s (first call {first:.1f})", flush=True)


def never_stopping(model: Any) -> Any:
    model.generation_config.eos_token_id = None
    return model


def on_cpu(schemes: list[str]) -> None:
    baseline = never_stopping(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32))
    contenders = {"transformers, float32": partial(baseline.generate, max_new_tokens=64, do_sample=False)}
    for scheme in schemes or ("w8a8", "w4a16"):
        contenders[scheme] = partial(hf.generate, never_stopping(hf.load(SMOLLM2, scheme, device="cpu")))
    print(f"64 tokens after 32, {torch.get_num_threads()} threads")
    report_rates(contenders, torch.randint(100, 40000, (1, 32)))


class Stopwatch:
    """Times one call as its streamer: `times` has the prompt and then each token, and `total` the whole call."""

    def __init__(self, model: Any, prompts: Tensor, **options: Any) -> None:
        self.times: list[float] = []
        self._start = time.perf_counter()
        hf.generate(model, prompts, 128, streamer=self, **options).cpu()
        self.total = time.perf_counter() - self._start

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter() - self._start)

    def end(self) -> None:
        pass


def report_batch(label: str, model: Any, batch: int, **options: Any) -> None:
    prompts = torch.randint(100, 40000, (batch, 128))
    torch.cuda.reset_peak_memory_stats()
    first, *rest = (Stopwatch(model, prompts, **options) for _ in range(4))
    rate = batch * 128 / statistics.median(call.total for call in rest)
    prompt = 1e3 * statistics.median(call.times[1] for call in rest)
    step = 1e3 * statistics.median((call.times[-1] - call.times[1]) / 127 for call in rest)
    print(
        f"  {label}: {rate:.1f} tokens/s; first token {prompt:.1f} ms, then {step:.3f} ms a step; "
        f"first call: first token {first.times[1]:.1f} s, second {first.times[2]:.1f} s; "
        f"peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB",
        flush=True,
    )


def on_gpu(schemes: list[str]) -> None:
    print(f"128 tokens after 128, {torch.cuda.get_device_name()}")
    for scheme in schemes or ("w4a16", "w8a8", "fp8"):
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16).eval().requires_grad_(False)
        quantize_(never_stopping(model), scheme)
        print(f"{scheme}: {torch.cuda.memory_allocated() / 1e9:.2f} GB resident")
        report_batch("batch 1", model, 1)
        report_batch("batch 1, top-p sampling", model, 1, temperature=0.7, top_p=0.9, seed=0)
        report_batch("batch 1, repetition penalty", model, 1, repetition_penalty=1.1)
        for batch in (16, 64):
            report_batch(f"batch {batch}", model, batch)
        del model
        gc.collect()


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cpu"], ["gpu"]):
        sys.exit(__doc__)
    torch.manual_seed(0)
    {"cpu": on_cpu, "gpu": on_gpu}[sys.argv[1]](sys.argv[2:])
