"""What both forward passes share: the batch, the layers' caches, attention's options and the rotary embedding."""

from copy import deepcopy

import pytest
import torch
from support import DEFAULT_DISPATCH
from tiny_models import (
    BOTH_PASSES,
    PROMPTS,
    SLIDING,
    WITH_LOGITS,
    assert_generates_as_transformers,
    assert_greedy,
    build,
    decoder_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infiniops import generation, hf
from infiniops.models.context_length import max_positions


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen2", SLIDING),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt_oss", {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_windows_soft_caps_and_sinks(monkeypatch, device, model_type, settings):
    monkeypatch.setattr("infiniops.models.forward.prefill_attention._QUERY_CHUNK", 4)
    model = build(device, model_type, **settings)
    if model_type == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert_generates_as_transformers(model, prompts)


@BOTH_PASSES
@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_a_scaled_rotary_embedding_has_its_scaled_context(device, kind):
    model = build(device, rope_parameters={"rope_type": kind, "factor": 3.0}, max_position_embeddings=10)
    reference, prompts = deepcopy(model), PROMPTS.to(device)
    for count in (2, 24, 4, 2):  # A dynamic one keeps the frequencies of its longest text.
        tokens = hf.generate(model, prompts, count)
        forced = {"prefix_allowed_tokens_fn": lambda row, ids, text=tokens: [int(text[row, len(ids)])]}
        steps = reference.generate(prompts, attention_mask=prompts != 0, max_new_tokens=count, **forced, **WITH_LOGITS)
        logits = torch.stack(steps.logits, dim=1)
        shortfall = logits.amax(dim=2) - logits.gather(2, tokens[:, 6:, None])[..., 0]
        assert shortfall.max() <= (0.05 if tokens.is_cuda else 0)
    assert max_positions(model.config) == 30


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@DEFAULT_DISPATCH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("padding", "window"), [(0, None), (1, None), (0, 100)])
def test_a_prompts_memory_is_linear_in_its_length(device, dtype, padding, window):
    model = build(device, "mistral", dtype=dtype, sliding_window=window, num_hidden_layers=1)

    def memory(length):
        prompts = torch.randint(1, 99, (1, length * (8 if device == "cuda" else 1)))
        prompts[:, :padding] = 0
        if device == "cpu":
            with LargestTensor() as largest:
                hf.generate(model, prompts, 1)
            return largest.elements
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        hf.generate(model, prompts, 1)
        return torch.cuda.max_memory_allocated() - before

    hf.generate(model, PROMPTS, 1)
    assert memory(1024) * 2.5 > memory(2048)


@BOTH_PASSES
def test_a_layer_that_the_model_holds_twice_has_a_cache_in_each_place(device):
    model = build(device, num_hidden_layers=3)
    model.model.layers[2] = model.model.layers[0]
    tokens = hf.generate(model, PROMPTS[:1], 10)
    assert len(decoder_of(model)._caches.layers) == 3
    model.config.use_cache = False  # The cache of `transformers` would confuse the two, as they have one `layer_idx`.
    assert_greedy(model, tokens, PROMPTS[:1])


@BOTH_PASSES
def test_a_batch_describes_each_sequences_tokens(device):
    model, batches, positions = build(device), [], ((PROMPTS != 0).cumsum(dim=1) - 1).to(device)
    with generation.decoder.Decoder.borrowed(model, 2, 6, 8) as decoder, torch.inference_mode():
        sequences, forward = decoder._sequences, decoder._sequences.forward
        sequences.forward = lambda batch: batches.append(deepcopy(batch)) or forward(batch)
        chosen = sequences.prefill(PROMPTS.to(device), positions, True).argmax(dim=1)
        sequences.decode()
    prefill, decode = batches
    assert (prefill.query_starts.tolist(), decode.query_starts.tolist()) == ([0, 6, 12], [0, 1, 2])
    assert (prefill.seq_lens.tolist(), decode.seq_lens.tolist()) == ([6, 3], [7, 4])
    assert (prefill.slots.tolist(), decode.slots.tolist()) == ([*range(6), -1, -1, -1, 256, 257, 258], [6, 259])
    assert prefill.last_of_each(prefill.input_ids).tolist() == [9, 30]
    assert torch.equal(decode.last_of_each(decode.input_ids), chosen)
