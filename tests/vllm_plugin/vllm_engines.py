"""Runs vLLM's engines on a GPU, in worker processes that each start one after another to share the slow imports."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from vllm_checkpoints import LOOPBACK

# Neither optional library is needed, and both compile for minutes at their first use.
ENVIRONMENT = LOOPBACK | {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
# For weight-only fp8, vLLM takes Humming even if it is not installed. These would move all other fp8 to Marlin too.
FP8_ON_MARLIN = {"VLLM_DISABLED_KERNELS": "HummingFP8ScaledMMLinearKernel", "VLLM_TEST_FORCE_FP8_MARLIN": "1"}
# With the cache's size given, vLLM does not measure the free memory, which the other engines keep changing.
ARGUMENTS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 256, "gpu_memory_utilization": 0.01}
ARGUMENTS |= {"kv_cache_memory_bytes": 2**26, "enable_prefix_caching": False}

PROMPTS = [[(7 * place + length) % 90 + 1 for place in range(length)] for length in (5, 20, 70)]
FORCED, STEPS = 11, 3
"""Every step generates this token, so that a near tie cannot make two engines diverge."""

_kept = []
"""Engines in one process share a memory pool for CUDA graphs, which PyTorch cannot reuse once its graphs are gone."""


def pool(workers, plugin, cache, **options):
    """The plug-in cannot be taken out of a process, so engines with and without it have separate pools."""
    environment = ENVIRONMENT | {"INFINIOPS_VLLM": str(int(plugin)), "VLLM_CACHE_ROOT": str(cache)}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(workers, context, _set_environment, (environment,), **options)


def _set_environment(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


def kill(process_ids):
    """Kill these processes and their descendants."""
    import psutil

    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(process_id).children(recursive=True), psutil.Process(process_id)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def print_to(log):
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def run_engine(folder, compiled, log):
    """Return the log-probabilities [prompt and step, token], and the names of our operators that a prefill ran."""
    print_to(log)
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        with pytest.MonkeyPatch.context() as patches:
            for name, value in FP8_ON_MARLIN.items() if "fp8a16" in folder.name else ():
                patches.setenv(name, value)
            return _measure(folder, compiled)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # Not all of vLLM's exceptions can be pickled.
    finally:
        cleanup_dist_env_and_memory()
        torch.compiler.reset()


def _measure(folder, compiled):
    from vllm import LLM, SamplingParams

    options = {"compilation_config": {"cudagraph_capture_sizes": [1, 4]}} if compiled else {"enforce_eager": True}
    llm = LLM(str(folder), skip_tokenizer_init=True, max_logprobs=-1, **ARGUMENTS, **options)
    _kept.append(llm)
    vocabulary = llm.model_config.get_vocab_size()
    sampling = SamplingParams(
        temperature=0,
        max_tokens=STEPS,
        logprobs=vocabulary,
        logit_bias={FORCED: 100},
        ignore_eos=True,
        detokenize=False,
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    # Alone, the first prompt decodes in the graph for one token. The others share the graph for four.
    results = [each for batch in (prompts[:1], prompts[1:]) for each in llm.generate(batch, sampling, use_tqdm=False)]
    assert all(list(result.outputs[0].token_ids) == [FORCED] * STEPS for result in results)
    steps = [step for result in results for step in result.outputs[0].logprobs]
    # A profiler sees no operator inside a CUDA graph, but these prompts are too long to be captured.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        llm.generate(prompts, sampling, use_tqdm=False)
    operators = {event.name for event in profile.events() if event.name.startswith("infiniops::")}
    return [[step[token].logprob for token in range(vocabulary)] for step in steps], operators
