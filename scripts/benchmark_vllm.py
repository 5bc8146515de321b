"""Times vLLM with the plug-in and without it, on Llama-3-8B's shape with random weights.

    python scripts/benchmark_vllm.py [w4a16] [fp8]

All the engines start at once, and need 13 GB of one GPU each. They then take turns, so that a change in the card's
clocks costs them all alike. A rate is new tokens over the time of the whole call, the prompt included.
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
from benchmark_generation import LLAMA_3_8B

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
_FP8 = {"type": "float", "num_bits": 8}
SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "w4a16": ("pack-quantized", {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}}),
    "fp8": (
        "float-quantized",
        {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _FP8 | {"strategy": "token", "dynamic": True}},
    ),
}
CASES = ((1, 128, 128), (16, 128, 128), (64, 128, 128), (1, 128, 1), (1, 4096, 1))
"""Each is a batch, a prompt's length and a number of new tokens."""

_engine: Any = None


class RandomWeights:
    """A worker extension. vLLM's dummy weights leave packed codes unset, and make all activations nearly zero."""

    def randomize(self: Any) -> None:
        for name, parameter in self.get_model().named_parameters():
            if name.endswith("weight_packed"):
                parameter.data.view(torch.uint8).random_()
            elif "norm" in name:
                parameter.data.fill_(1)
            elif "embed" in name or "lm_head" in name:
                parameter.data.normal_(std=1 if "embed" in name else 0.02)


def start(scheme: str, plug_in: bool) -> None:
    """Start this process's engine, and build every kernel that the cases need."""
    global _engine
    os.environ.update(ENVIRONMENT, INFINIOPS_VLLM=str(int(plug_in)))
    from vllm import LLM

    stored_as, group = SCHEMES[scheme]
    settings = {"quant_method": "compressed-tensors", "format": stored_as, "quantization_status": "compressed"}
    settings |= {"config_groups": {"linear": {"targets": ["Linear"], **group}}, "ignore": ["lm_head"]}
    LLAMA_3_8B.update({"architectures": ["LlamaForCausalLM"], "quantization_config": settings})
    with tempfile.TemporaryDirectory() as folder:
        LLAMA_3_8B.save_pretrained(folder)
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


def report(scheme: str, without: ProcessPoolExecutor, with_plug_in: ProcessPoolExecutor) -> None:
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
        print(f"{scheme}, {figures} ({theirs / ours:.3f}x)", flush=True)


def main(schemes: list[str]) -> None:
    with ExitStack() as stack:
        engines = {}
        for key in ((scheme, plug_in) for scheme in schemes for plug_in in (False, True)):
            engines[key] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            stack.callback(engines[key].submit, stop)
        for started in [engine.submit(start, *key) for key, engine in engines.items()]:
            started.result()
        for scheme in schemes:
            report(scheme, engines[scheme, False], engines[scheme, True])


if __name__ == "__main__":
    if set(sys.argv[1:]) - SCHEMES.keys():
        sys.exit(__doc__)
    main(sys.argv[1:] or list(SCHEMES))
