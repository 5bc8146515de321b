"""Compiled engines on our attention, with prompts that take several steps while other sequences decode."""

import traceback

import packers
import torch
from vllm_engines import ARGUMENTS, print_to
from vllm_mixtures import write_mixture

ALLOWED, STEPS = [11, 12], 12
_DRAFTS = {"method": "custom_class", "model": f"{__name__}.Proposer", "num_speculative_tokens": 2}
ENGINES = {
    "llama": ({}, 0.04),
    "gpt-oss": ({}, 0.04),
    "llama-fp8-drafts": ({"kv_cache_dtype": "fp8", "speculative_config": _DRAFTS}, 0.14),
    "deepseek": ({}, 0.04),
    "deepseek-fp8-drafts": ({"kv_cache_dtype": "fp8", "speculative_config": _DRAFTS}, 0.14),
}
"""The arguments of each, and the limit of any step's error. vLLM 0.26 gives the first its newer model runner."""
_LLAMA = {"hidden_size": 256, "head_dim": 128}
_DEEPSEEK = {"hidden_size": 256, "num_key_value_heads": 8, "q_lora_rank": None, "first_k_dense_replace": 2}

_LONGEST = 2048
_tokens = torch.randint(1, 96, (3000,), generator=torch.Generator().manual_seed(0)).tolist()
_first, _long = _tokens[:5], _tokens[1000:2500]
BATCHES = [[_first], [_tokens[5:30], _tokens[30:730], _long, _tokens[730:747]], [_long[:1100] + _first, _long[:40]]]
"""The last batch finds its prefixes in the cache."""


class Proposer:
    """Drafts the first allowed token, which is sometimes right."""

    def __init__(self, config):
        self.drafts = [ALLOWED[0]] * config.num_speculative_tokens

    def propose(self, sampled, *others, **keywords):
        return [self.drafts * bool(tokens) for tokens in sampled]


def write(folder, name):
    """Write two layers with few keys that matter to each query, so that a wrong key shows. Return the float model."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 8, "max_position_embeddings": _LONGEST}
    if name == "gpt-oss":
        model = write_mixture(folder, name, **sizes, num_key_value_heads=1, sliding_window=128)
    else:
        family, own = ("deepseek_v3", _DEEPSEEK) if "deepseek" in name else ("llama", _LLAMA)
        model = packers.float_model(family, **sizes, **own).bfloat16().float()
        model.config.architectures, model.config.dtype = [type(model).__name__], "bfloat16"
        packers.write(folder, model, {key: each.bfloat16() for key, each in model.state_dict().items()}, None)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its frequencies were rounded too.
    changed = {}
    for key, each in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            changed[key] = each.mul_(4)
        elif key.endswith("v_proj.weight"):
            changed[key] = each.mul_(2)
        elif key.endswith("sinks"):
            changed[key] = each.copy_(torch.arange(len(each)))
        elif ".router." in key:  # Every token takes the same experts, so that rounding changes no choice.
            changed[key] = each.copy_(torch.arange(len(each))) if each.ndim == 1 else each.zero_()
    packers.change_tensors(folder, lambda tensors: [tensors[key].copy_(each) for key, each in changed.items()])
    return model


def run_engine(folder, name, log):
    print_to(log)
    try:
        return measure(folder, name)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # Not all of vLLM's exceptions can be pickled.


def measure(folder, name, **overrides):
    """Return each sequence's tokens, log-probabilities and cached tokens, our operators, and the kernels built late."""
    from vllm import LLM, SamplingParams

    from infiniops_backends.cupy.jit.kernel import cached_kernel

    arguments = ARGUMENTS | {"max_model_len": _LONGEST, "enable_prefix_caching": True, "skip_tokenizer_init": True}
    # A sequence with drafts has three tokens. The graphs around attention also take short prompts.
    arguments |= {"compilation_config": {"cudagraph_capture_sizes": [1, 3, 4, 12, 48]}, "max_logprobs": -1}
    if name not in ("llama", "gpt-oss") or torch.cuda.get_device_capability() != (9, 0):
        arguments["attention_backend"] = "CUSTOM"
    llm = LLM(str(folder), **arguments | ENGINES[name][0] | overrides)
    vocabulary = llm.model_config.get_vocab_size()
    sampling = SamplingParams(
        temperature=0, max_tokens=STEPS, logprobs=vocabulary, allowed_token_ids=ALLOWED, detokenize=False
    )

    def generate(batch):
        return llm.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling, use_tqdm=False)

    sequences, built = [], cached_kernel.cache_info().currsize
    for result in (result for batch in BATCHES for result in generate(batch)):
        [output] = result.outputs
        logprobs = [[step[token].logprob for token in range(vocabulary)] for step in output.logprobs]
        sequences.append(([*result.prompt_token_ids, *output.token_ids], logprobs, result.num_cached_tokens))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        generate([_tokens[2500:]])
    operators = {event.name for event in profile.events() if event.name.startswith("infiniops::")}
    return sequences, operators, cached_kernel.cache_info().currsize - built


@torch.no_grad()
def errors_of(model, sequences):
    """Return [sequence, step], as a share of the spread of the exact log-probabilities."""
    exact = torch.stack([model(torch.tensor([each[0][:-1]])).logits[0, -STEPS:] for each in sequences]).log_softmax(2)
    ours = torch.tensor([each[1] for each in sequences])
    return (ours - exact).norm(dim=2) / (exact - exact.mean(2, keepdim=True)).norm(dim=2)


def assert_right(name, model, outcome, log):
    sequences, operators, built_late = outcome
    errors = errors_of(model, sequences)
    print(f"\nerrors of {name}: mean {errors.mean():.4f}, worst of each sequence {errors.amax(1).numpy().round(3)}")
    assert errors.max() < ENGINES[name][1]
    if "deepseek" in name:  # Only its decoding is ours, which a CUDA graph hides from the profiler.
        assert "attention has 2 layers (2 on InfiniOpsMLABackend)" in log
    else:
        assert "attention has 2 layers (2 on InfiniOpsAttentionBackend)" in log
        assert {"infiniops::attention_prefill", "infiniops::write_kv_cache"} <= operators
    assert sequences[-2][2] > 1000, "the prefix was not reused"
    assert not built_late, "the results are right, but kernels were built while serving"
