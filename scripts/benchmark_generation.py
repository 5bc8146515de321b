"""Times whole models through `infiniops.hf`, at batch 1.

    python scripts/benchmark_generation.py cpu    SmolLM2-135M beside float32 `transformers`
    python scripts/benchmark_generation.py gpu    Llama-3-8B's shape with random weights; writes 16 GB to TMPDIR

A rate is new tokens over the time of the whole call, the prompt included: the median of five calls after a first.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from infiniops import hf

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


def on_cpu() -> None:
    baseline = never_stopping(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32))
    contenders = {"transformers, float32": partial(baseline.generate, max_new_tokens=64, do_sample=False)}
    for scheme in ("w8a8", "w4a16"):
        contenders[scheme] = partial(hf.generate, never_stopping(hf.load(SMOLLM2, scheme, device="cpu")))
    print(f"64 tokens after 32, {torch.get_num_threads()} threads")
    report_rates(contenders, torch.randint(100, 40000, (1, 32)))


def on_gpu() -> None:
    with TemporaryDirectory() as folder:
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16).save_pretrained(folder)
        print(f"128 tokens after 128, {torch.cuda.get_device_name()}")
        for scheme in ("w4a16", "w8a8", "fp8"):
            before = torch.cuda.memory_allocated()
            model = hf.load(folder, scheme)
            print(f"{scheme}: {(torch.cuda.memory_allocated() - before) / 1e9:.2f} GB resident")
            report_rates({scheme: partial(hf.generate, model, max_new_tokens=128)}, torch.randint(100, 40000, (1, 128)))
            del model


if __name__ == "__main__":
    if sys.argv[1:] not in (["cpu"], ["gpu"]):
        sys.exit(__doc__)
    torch.manual_seed(0)
    {"cpu": on_cpu, "gpu": on_gpu}[sys.argv[1]]()
