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
    assert_has_the_logits_of,
    build,
    chunks_of_size,
    decoder_of,
    prefill_sizes,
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
    chunks_of_size(monkeypatch, 4)
    model = build(device, model_type, **settings)
    if model_type == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert_generates_as_transformers(model, prompts)


@BOTH_PASSES
@pytest.mark.parametrize("kind", ["yarn", "linear", "dynamic"])
def test_a_scaled_rotary_embedding_has_its_scaled_context(monkeypatch, device, kind):
    chunks_of_size(monkeypatch, 4)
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


def test_a_rotary_scale_that_follows_the_whole_prompts_length_is_left_to_transformers(monkeypatch, which_loop):
    chunks_of_size(monkeypatch, 2)
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4}
    rope |= {"short_mscale": 1.0, "long_mscale": 2.0}
    model = build("cpu", "phimoe", rope_parameters=rope, max_position_embeddings=8, num_local_experts=2)
    assert_has_the_logits_of(model, model)
    assert "changes with the text's length" in which_loop()


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
@pytest.mark.parametrize("size", [1, 3, 7, 8, 64])
def test_ragged_prompts_are_cut_anywhere_and_their_padding_is_not_computed(monkeypatch, model_type, size):
    chunks_of_size(monkeypatch, size)
    model, prompts = build("cpu", model_type), torch.randint(1, 99, (4, 9))
    prompts[0, :2] = prompts[1, :8] = prompts[3, 2:6] = 0
    with prefill_sizes() as sizes:
        assert_has_the_logits_of(model, model, prompts, 2)
    assert sizes == [len(chunk) for chunk in torch.empty(22).split(size)]


class Results(TorchDispatchMode):
    """Keeps the sizes of the floating-point tensors that operators make."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not any(each.alias_info for each in func._schema.returns):
            self.sizes += [
                each.numel() for each in tree_leaves(result) if torch.is_tensor(each) and each.is_floating_point()
            ]
        return result


@DEFAULT_DISPATCH
@pytest.mark.parametrize(("model_type", "padding"), [("mistral", 0), ("gemma2", 1)])
def test_a_prompts_memory_is_flat_in_its_length(monkeypatch, device, model_type, padding):
    chunks_of_size(monkeypatch, 128)
    model = build(device, model_type, sliding_window=100, num_hidden_layers=1)

    def memory(length):
        prompts = torch.randint(1, 99, (1, length))
        prompts[:, :padding] = 0
        if device == "cpu":
            with Results() as results:
                hf.generate(model, prompts, 1)
            return max(results.sizes)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        hf.generate(model, prompts, 1)
        return torch.cuda.max_memory_allocated() - before

    with_the_cache = memory(2048)
    assert memory(1024) <= 1.1 * memory(256) < 1.1 * with_the_cache


@pytest.mark.parametrize(("model_type", "rows"), [("llama", [1, 1]), ("gemma", [1, 1, 1])])
def test_a_prefill_computes_one_row_of_logits_for_each_prompt_or_chunk(monkeypatch, model_type, rows):
    chunks_of_size(monkeypatch, 4)
    model, linear, seen = build("cpu", model_type), torch.nn.functional.linear, []

    def counting_linear(x, weight, bias=None):
        if weight.data_ptr() == model.lm_head.weight.data_ptr():
            seen.append(x.numel() // 64)
        return linear(x, weight, bias)

    monkeypatch.setattr(generation.decoder, "foreign_code", lambda model: None)
    monkeypatch.setattr(torch.nn.functional, "linear", counting_linear)
    hf.generate(model, PROMPTS, 1)
    assert seen == rows


@BOTH_PASSES
def test_a_layer_that_the_model_holds_twice_has_a_cache_in_each_place(device):
    model = build(device, num_hidden_layers=3)
    model.model.layers[2] = model.model.layers[0]
    tokens = hf.generate(model, PROMPTS[:1], 10)
    assert len(decoder_of(model)._caches.layers) == 3
    model.config.use_cache = False  # The cache of `transformers` would confuse the two, as they have one `layer_idx`.
    assert_greedy(model, tokens, PROMPTS[:1])


def test_a_batch_describes_each_sequences_tokens(monkeypatch):
    chunks_of_size(monkeypatch, 7)
    model, batches = build("cpu"), []
    with generation.decoder.Decoder.borrowed(model, 2, 6, 8) as decoder, torch.inference_mode():
        sequences, forward = decoder._sequences, decoder._sequences.forward
        sequences.forward = lambda batch: batches.append(deepcopy(batch)) or forward(batch)
        chosen = decoder.prefill(generation.chunks.left_aligned(PROMPTS, PROMPTS != 0)).argmax(dim=1)
        sequences.decode()
    assert [each.input_ids.tolist() for each in batches] == [[5, 17, 80, 3, 44, 9, 61], [2, 30], chosen.tolist()]
    assert [each.positions.tolist() for each in batches] == [[*range(6), 0], [1, 2], [6, 3]]
    assert [each.slots.tolist() for each in batches] == [[*range(6), 256], [257, 258], [6, 259]]
    assert [each.seq_lens.tolist() for each in batches] == [[6, 1], [6, 3], [7, 4]]
    assert [each.query_starts.tolist() for each in batches[:2]] == [[0, 6, 7], [0, 0, 2]]
    assert [each.logit_indices.tolist() for each in batches[:2]] == [[5], [1]]
