"""Times whole models through `infiniops.hf`.

    python scripts/benchmark_generation.py cpu [SCHEME ...]    SmolLM2-135M beside float32 `transformers`
    python scripts/benchmark_generation.py gpu [NAME ...]      large models' shapes with random weights

A NAME is a scheme for Llama-3-8B, or two such as `w4a16+w8a16`, of which the second is the head's. It may also be
`qwen3-30b-a3b` (w4a16), or `gpt-oss-20b` (MXFP4 experts, and the rest in bfloat16).

A rate is new tokens over the time of the whole call, the prompt included. Times are medians after one warm-up call.
On a GPU it also gives the time to the first token after a long prompt, and after a chat's next turn on that text.
The first call's time to its first token includes building any kernels that are not cached.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GptOssConfig, LlamaConfig, Qwen3MoeConfig

from infiniops import QuantizationConfig, hf, quantize_, quantize_weight
from infiniops.nn import Experts, join_projections_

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
QWEN3_30B_A3B = Qwen3MoeConfig(
    vocab_size=151936,
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
)
GPT_OSS_20B = GptOssConfig(num_hidden_layers=24, num_local_experts=32)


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
        self.text = hf.generate(model, prompts, 128, streamer=self, **options).cpu()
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


def report_long_prompt(model: Any, length: int, turn: int = 32) -> None:
    """Each round has a new random prompt, so that only the turn that follows it finds its text in the cache."""
    prompts, turns = [], []
    for _ in range(4):
        prompts.append(call := Stopwatch(model, torch.randint(100, 40000, (1, length))))
        turns.append(Stopwatch(model, torch.cat([call.text, torch.randint(100, 40000, (1, turn))], dim=1)))
    prompt, later = (1e3 * statistics.median(call.times[1] for call in calls[1:]) for calls in (prompts, turns))
    print(f"  first token after {length}: {prompt:.1f} ms; after a next turn of {turn}: {later:.1f} ms", flush=True)


def random_float(config: Any) -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def random_mixture(config: Any, width_key: str, scheme: str, gating: str = "silu", bias: bool = False) -> Any:
    """Build a model with quantized experts, which never exists in floating point.

    One layer's experts are quantized, and every layer gets its own copy of them. The embeddings outweigh what the
    layers add, so that the tokens stay distinct and spread over the experts.
    """
    hidden, width, narrow = config.hidden_size, getattr(config, width_key), deepcopy(config)
    narrow.update({width_key: 1, "initializer_range": 0.002})
    model = random_float(narrow)
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "gate.weight", "router.weight", "lm_head.weight")):
            weight.normal_(std=1 if "embed" in name else 0.02)

    def random(*shape: int) -> Tensor:
        return model.lm_head.weight.new_empty(config.num_local_experts, *shape).normal_(std=0.002)

    stacks = [quantize_weight(random(*shape), scheme).prepack() for shape in ((2 * width, hidden), (hidden, width))]
    biases = {"gate_up_bias": random(2 * width), "down_bias": random(hidden)} if bias else {}
    for layer in model.model.layers:
        layer.mlp.experts = Experts.from_weights(*stacks, **biases, gating=gating)
    return model


def random_model(name: str) -> Any:
    if name == "qwen3-30b-a3b":
        return quantize_(random_mixture(QWEN3_30B_A3B, "moe_intermediate_size", "w4a16"), "w4a16")
    if name == "gpt-oss-20b":
        model = random_mixture(GPT_OSS_20B, "intermediate_size", "mxfp4", gating="gpt_oss", bias=True)
        join_projections_(model)
        return model
    scheme, _, head = name.partition("+")
    config = replace(QuantizationConfig.load(scheme), ignore=(), overrides={"lm_head": head}) if head else scheme
    return quantize_(random_float(LLAMA_3_8B), config)


def on_gpu(names: list[str]) -> None:
    print(f"128 tokens after 128, {torch.cuda.get_device_name()}")
    for name in names or ("w4a16", "w4a16+w8a16", "w8a8", "fp8", "qwen3-30b-a3b", "gpt-oss-20b"):
        start = time.perf_counter()
        model = never_stopping(random_model(name))
        seconds = time.perf_counter() - start
        print(f"{name}: {torch.cuda.memory_allocated() / 1e9:.2f} GB resident, built in {seconds:.1f} s", flush=True)
        report_batch("batch 1", model, 1)
        report_batch("batch 1, top-p sampling", model, 1, temperature=0.7, top_p=0.9, seed=0)
        report_batch("batch 1, repetition penalty", model, 1, repetition_penalty=1.1)
        report_long_prompt(model, 4096)
        for batch in (16, 64):
            report_batch(f"batch {batch}", model, batch)
        del model
        gc.collect()


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cpu"], ["gpu"]):
        sys.exit(__doc__)
    torch.manual_seed(0)
    {"cpu": on_cpu, "gpu": on_gpu}[sys.argv[1]](sys.argv[2:])
