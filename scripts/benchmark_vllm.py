"""Times vLLM with the plug-in and without it, on well-known models' shapes with random weights.

    python scripts/benchmark_vllm.py [w4a16] [fp8] [qwen3-30b-a3b] [gpt-oss-20b]

The first two are Llama-3-8B's shape, and the default. Qwen3-30B-A3B has 4-bit weights, and gpt-oss-20b MXFP4 experts.
Each model has two engines on one GPU. All the Llamas' start at once, and need 13 GB each; the larger mixtures follow
one by one. A model's engines take turns, so that a change in the card's clocks costs both alike. A rate is new tokens
over the time of the whole call, the prompt included.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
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
CASES = ((1, 128, 128), (16, 128, 128), (64, 128, 128), (1, 128, 1), (1, 4096, 1))
"""Each is a batch, a prompt's length and a number of new tokens."""

_engine: Any = None


class RandomWeights:
    """A worker extension. vLLM's dummy weights leave packed codes unset, and make all activations nearly zero.

    Routers that small would also send every token to the same experts.
    """

    def randomize(self: Any) -> None:
        for name, parameter in self.get_model().named_parameters():
            if name.endswith("weight_packed"):
                parameter.data.view(torch.uint8).random_()
            elif "norm" in name:
                parameter.data.fill_(1)
            elif "embed" in name or name.endswith(("lm_head.weight", ".gate.weight", "router.weight")):
                parameter.data.normal_(std=1 if "embed" in name else 0.02)


def start(model: str, plug_in: bool) -> None:
    """Start this process's engine, and build every kernel that the cases need."""
    global _engine
    os.environ.update(ENVIRONMENT, INFINIOPS_VLLM=str(int(plug_in)))
    from vllm import LLM

    architecture, config, settings = MODELS[model]
    config.update({"architectures": [architecture], "quantization_config": settings})
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        _engine = LLM(
            folder,
            dtype="bfloat16",
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls="benchmark_vllm.RandomWeights",
            enable_prefix_caching=False,
            max_model_len=4352,
            max_num_seqs=64,
            max_num_batched_tokens=8192,
            gpu_memory_utilization=0.03,  # This is only the share that must be free at the start.
            kv_cache_memory_bytes=int(2.5e9),
            compilation_config={"cudagraph_capture_sizes": [1, 16, 64, 128]},
        )
    _engine.collective_rpc("randomize")
    for batch, length, _ in CASES:
        time_call(batch, length, 2)


def time_call(batch: int, length: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in torch.randint(100, 40000, (batch, length)).tolist()]
    greedy = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
    before = time.perf_counter()
    _engine.generate(prompts, greedy, use_tqdm=False)
    return time.perf_counter() - before


def stop() -> None:
    if _engine is not None:
        _engine.llm_engine.engine_core.shutdown()


def report(model: str, without: ProcessPoolExecutor, with_plug_in: ProcessPoolExecutor) -> None:
    for batch, length, new_tokens in CASES:
        turns = [
            [engine.submit(time_call, batch, length, new_tokens).result() for engine in (without, with_plug_in)]
            for _ in range(12 if new_tokens == 1 else 4)
        ]
        theirs, ours = map(statistics.median, zip(*turns[1:], strict=True))
        if new_tokens == 1:
            figures = f"first token after {length}: {1e3 * theirs:.1f} ms, with the plug-in {1e3 * ours:.1f}"
        else:
            tokens = batch * new_tokens
            figures = f"batch {batch}: {tokens / theirs:.0f} tokens/s, with the plug-in {tokens / ours:.0f}"
        print(f"{model}, {figures} ({theirs / ours:.3f}x)", flush=True)


def main(models: list[str]) -> None:
    with ExitStack() as stack:
        engines = {}
        for key in ((model, plug_in) for model in models for plug_in in (False, True)):
            engines[key] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            stack.callback(engines[key].submit, stop)
        for started in [engine.submit(start, *key) for key, engine in engines.items()]:
            started.result()
        for model in models:
            report(model, engines[model, False], engines[model, True])


if __name__ == "__main__":
    if set(sys.argv[1:]) - MODELS.keys():
        sys.exit(__doc__)
    chosen = sys.argv[1:] or ["w4a16", "fp8"]
    llamas = [model for model in chosen if MODELS[model][1] is LLAMA_3_8B]
    for together in (llamas, *([model] for model in chosen if model not in llamas)):
        main(together)
