"""`hf.generate` takes the keywords and the `generation_config` of `model.generate`, and gives its tokens."""

from unittest.mock import Mock

import pytest
import tokenizers
import torch
import transformers
from support import DEFAULT_DISPATCH
from tiny_models import OURS, PROMPTS, build, reference

from infiniops import generation, hf, use_backend
from infiniops.runtime import dispatch
from infiniops_backends.cpu.registry import REGISTRY


class EndsIn(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return input_ids[:, -1] % 5 == 0


GREEDY = [
    {"repetition_penalty": 3.0},
    {"forced_eos_token_id": 7},
    {"suppress_tokens": list(range(50))},
    {"begin_suppress_tokens": list(range(94))},
    {"no_repeat_ngram_size": 1},
    {"bad_words_ids": [[each] for each in range(40)], "sequence_bias": [[[50], 1.5]]},
    {"eos_token_id": list(range(1, 60)), "min_new_tokens": 4},
    {"eos_token_id": list(range(1, 20)), "pad_token_id": 98, "repetition_penalty": 2.0},
    {"eos_token_id": 4, "exponential_decay_length_penalty": (2, 3.0)},
    {"guidance_scale": 3.0},
]


@DEFAULT_DISPATCH
@pytest.mark.parametrize("settings", GREEDY, ids=lambda each: next(iter(each)))
def test_a_setting_applies_as_a_keyword_and_from_the_generation_config(device, which_loop, settings):
    model = build(device)
    expected = reference(model, **settings)
    assert not torch.equal(expected, reference(model))
    assert torch.equal(hf.generate(model, PROMPTS, 12, **settings), expected)
    model.generation_config.update(**settings, do_sample=True, temperature=5.0)
    assert torch.equal(hf.generate(model, PROMPTS, 12), expected)
    assert OURS in which_loop()


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"temperature": 1.0},
        {"temperature": 3.0, "top_k": None},
        {"top_p": 0.9},
        {"top_p": 0.9, "top_k": 0},
        {"top_k": 3},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5},
        {"temperature": 2.0, "typical_p": 0.5},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_sampling_draws_the_tokens_of_transformers(device, which_loop, settings):
    model = build(device)
    model.generation_config.update(do_sample=True, top_k=7, temperature=1.5)
    expected = reference(model, **settings | {"do_sample": True})
    torch.manual_seed(3)
    assert torch.equal(hf.generate(model, PROMPTS, 12, **settings), expected)
    assert torch.equal(hf.generate(model, PROMPTS, 12, seed=3, **settings), expected)
    assert OURS in which_loop()
    assert torch.equal(hf.generate(model, PROMPTS, 12, seed=3, return_dict_in_generate=True, **settings)[0], expected)
    assert OURS not in which_loop()


@pytest.mark.parametrize("fallback", [False, True])
def test_a_seed_leaves_the_global_generator_alone(fallback):
    model = build("cpu")
    state = torch.get_rng_state()
    hf.generate(model, PROMPTS, 3, temperature=1, seed=1, return_dict_in_generate=fallback)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("settings", [{"temperature": 0, "top_p": 0.5}, {"do_sample": False, "temperature": 9.0}])
def test_zero_temperature_or_do_sample_false_stays_greedy(settings):
    model = build("cpu")
    assert torch.equal(hf.generate(model, PROMPTS, 12, **settings), reference(model))


@DEFAULT_DISPATCH
@pytest.mark.parametrize("vocabulary", [20, 999, 49152])
def test_candidates_hold_all_that_top_k_keeps_ties_included(device, vocabulary):
    logits, ids = torch.randn(8, vocabulary, device=device).bfloat16(), torch.ones(8, 1, dtype=torch.int64)
    warpers = transformers.LogitsProcessorList(
        [transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(50)]
    )
    scores, candidates = generation.sampling.Sampler(warpers, False, None)(ids, logits)
    spread = torch.full_like(logits, -torch.inf, dtype=torch.float32).scatter(1, candidates, scores)
    assert torch.equal(spread, warpers(ids, logits.float()))


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    "settings",
    [
        {"stopping_criteria": [EndsIn()]},
        {"stopping_criteria": [EndsIn()], "eos_token_id": 1},
        {"stopping_criteria": [transformers.MaxLengthCriteria(9)]},
        {"max_time": 0.0},
        {"logits_processor": [lambda ids, scores: scores.roll(int(ids.sum()), dims=1)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids) + row, 90]},
        {"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 0, 1]])},
    ],
    ids=lambda each: next(iter(each)),
)
def test_a_callers_own_processors_criteria_and_mask(device, which_loop, settings):
    model = build(device)
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in settings.items()}
    assert torch.equal(hf.generate(model, PROMPTS, 12, **settings), reference(model, **moved))
    assert OURS in which_loop()


def test_tokens_that_a_callers_processor_ties_are_all_drawn():
    model, settings = build("cpu"), {"do_sample": True, "top_k": 2, "logits_processor": [lambda ids, x: 0 * x]}
    assert torch.equal(hf.generate(model, PROMPTS, 12, seed=3, **settings), reference(model, **settings))


def test_the_prompt_may_be_named_inputs_or_left_out():
    model = build("cpu")
    assert torch.equal(hf.generate(model, inputs=PROMPTS, max_new_tokens=12), reference(model))
    assert torch.equal(hf.generate(model, bos_token_id=5, max_new_tokens=12), reference(model, PROMPTS[:1, :1]))


def test_stop_strings(which_loop):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(33 + index): index for index in range(99)}, []))
    words.decoder = tokenizers.decoders.Fuse()
    model, tokenizer = build("cpu"), transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    endless = reference(model, PROMPTS[:1])
    settings = {"stop_strings": tokenizer.decode(endless[0, 8:10]), "tokenizer": tokenizer}
    assert torch.equal(hf.generate(model, PROMPTS[:1], 12, **settings), endless[:, :10])
    assert OURS in which_loop()


def test_the_length_is_64_new_tokens_unless_the_call_gives_another():
    model = build("cpu")
    model.generation_config.max_length = 20
    assert hf.generate(model, PROMPTS).shape == (2, 70)
    assert hf.generate(model, PROMPTS, max_length=9).shape == (2, 9)
    assert hf.generate(model, PROMPTS, generation_config=transformers.GenerationConfig(max_new_tokens=2)).shape == (
        2,
        8,
    )


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"num_beams": 3}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"stopping_criteria": [transformers.MaxLengthCriteria(23)]}, "a stopping criterion that raises the length"),
        ({"position_ids": torch.tensor([[0, 2, 4, 6, 8, 10]])}, "the argument position_ids"),
        ({"prompts": torch.tensor([[5, 17, 0]])}, "a prompt that ends in padding"),
    ],
)
def test_other_calls_go_through_transformers(device, which_loop, settings, why):
    model, settings = build(device), dict(settings)
    prompts = settings.pop("prompts", PROMPTS[:1])
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in settings.items()}
    assert torch.equal(hf.generate(model, prompts, 12, **settings), reference(model, prompts, **moved))
    assert which_loop().endswith(f"model.generate, because of {why}")


@pytest.mark.parametrize("operator", ["write_kv_cache", "attention_prefill", "attention_decode"])
def test_a_forced_backend_that_lacks_an_operator_of_the_loop_still_generates(monkeypatch, which_loop, operator):
    model = build("cpu", config="w4a16")
    monkeypatch.delitem(REGISTRY.implementations, operator)
    dispatch.choose.cache_clear()
    with use_backend("cpu"):
        assert torch.equal(hf.generate(model, PROMPTS, 12), reference(model))
    assert which_loop().endswith(f"because of a forced backend without {operator}")


def test_a_call_that_is_handed_over_in_the_prefill_streams_each_token_once():
    model, streamer = build("cpu", sliding_window=8), Mock()
    tokens = hf.generate(model, PROMPTS, 12, streamer=streamer)
    assert torch.equal(torch.column_stack([call.args[0] for call in streamer.put.call_args_list]), tokens)
    streamer.end.assert_called_once()


def test_nan_logits_raise_through_transformers_too():
    model, streamer = build("cpu"), Mock()
    model.lm_head.weight[70] = torch.nan
    with pytest.raises(RuntimeError, match="the logits are NaN"):
        hf.generate(model, PROMPTS, 3, streamer=streamer, return_dict_in_generate=True)
    streamer.end.assert_called_once()
    assert hf.generate(model, PROMPTS, 3, remove_invalid_values=True).shape == (2, 9)


@DEFAULT_DISPATCH
def test_learned_positions_end_in_an_error_and_rotary_ones_do_not(device):
    rotary, learned = build(device, max_position_embeddings=10), build(device, "gpt2", max_position_embeddings=10)
    assert torch.equal(hf.generate(rotary, PROMPTS, 12), reference(rotary))
    tokens, padded = hf.generate(learned, PROMPTS[:1], 5), torch.nn.functional.pad(PROMPTS, (9, 0))
    assert torch.equal(tokens, reference(learned, PROMPTS[:1], 5))
    assert torch.equal(hf.generate(learned, padded, 3, num_beams=2), reference(learned, padded, 3, num_beams=2))
    assert torch.equal(hf.generate(learned, PROMPTS[:1], 99, eos_token_id=int(tokens[0, 6])), tokens[:, :7])
    for prompts in (PROMPTS, torch.ones(1, 11, dtype=torch.int64)):
        with pytest.raises(ValueError, match="11 positions, but GPT2LMHeadModel has 10"):
            hf.generate(learned, prompts, 6)
