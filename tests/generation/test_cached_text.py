"""A prompt that continues the last call's text computes only its new tokens, and never reads stale keys."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier
from unittest.mock import Mock

import peft
import pytest
import torch
from support import DEFAULT_DISPATCH, relative_error
from tiny_models import (
    GEMMA_4,
    LATENT,
    PROMPTS,
    Scores,
    assert_has_the_logits_of,
    build,
    chunks_of_size,
    decoder_of,
    forcing,
    prefill_sizes,
)

from infiniops import generation, hf, quantize_
from infiniops.models.checksum import checksum

FAMILIES = {"mistral": {"sliding_window": 7}, "deepseek_v3": LATENT, "gemma4_text": GEMMA_4}


def continued(text, count=3):
    return torch.cat([text.cpu(), torch.randint(1, 99, (len(text), count))], dim=1)


def computed_for(model, prompts):
    """How many tokens a call prefills. Its logits must be those of a copy of the model, which has nothing cached."""
    scores, text = [Scores(), Scores()], continued(prompts)
    hf.generate(deepcopy(model), prompts, 3, logits_processor=[scores[0], forcing(text)])
    with prefill_sizes() as sizes:
        hf.generate(model, prompts, 3, logits_processor=[scores[1], forcing(text)])
    assert relative_error(*map(torch.stack, scores)) < 1e-4
    return sum(sizes)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_turn_of_a_chat_computes_its_new_tokens(monkeypatch, model_type):
    chunks_of_size(monkeypatch, 5)
    model, text = build("cpu", model_type, **FAMILIES[model_type]), PROMPTS
    for expected in (9, 8, 8):  # The last token of an answer has not been fed.
        with prefill_sizes() as sizes:
            text = continued(assert_has_the_logits_of(model, model, text))
        assert sum(sizes) == expected


@DEFAULT_DISPATCH
def test_a_long_text_is_reused_until_a_weight_changes(device):
    model = build(device)
    text, reused = assert_has_the_logits_of(model, model, torch.randint(1, 99, (1, 260))), []
    for factor in (1, -1, 1):
        model.model.layers[0].self_attn.k_proj.weight.data.mul_(factor)
        text = assert_has_the_logits_of(model, model, continued(text))
        reused.append(int(decoder_of(model)._text._reused))
    assert reused == [263, 0, 277]


def test_one_recorded_prefill_serves_the_turns_after_texts_of_any_length(monkeypatch):
    monkeypatch.setitem(generation.decoder._RECORDED_PROMPT_TOKENS, "cpu", 64)
    model, text = build("cpu"), torch.randint(1, 99, (2, 40))
    for count in (1, 20, 7):
        text = continued(assert_has_the_logits_of(model, model, text), count)
    assert list(decoder_of(model)._prefills) == [64] and decoder_of(model)._text._reused.tolist() == [48, 48]


def test_each_sequence_keeps_its_own_common_prefix():
    model = build("cpu")
    text = hf.generate(model, torch.randint(1, 99, (4, 8)), 4)
    prompts = torch.cat([torch.zeros(4, 2, dtype=torch.int64), text], dim=1)
    prompts[1, 7] = prompts[1, 7] % 98 + 1  # An edit after five tokens.
    prompts[2, 2] = prompts[2, 2] % 98 + 1  # Another text altogether.
    prompts[3] = torch.nn.functional.pad(text[3, :3], (11, 0))  # A text that was cut short.
    assert text.all() and computed_for(model, prompts) == 1 + 7 + 12 + 1


def test_a_repeated_call_is_computed_as_before_so_that_a_seed_draws_the_same_text():
    model, prompts = build("cpu", dtype=torch.bfloat16), PROMPTS
    for expected in (9, 8):
        scores = [Scores(), Scores()]
        with prefill_sizes() as sizes:
            texts = [hf.generate(model, prompts, 4, top_k=3, seed=0, logits_processor=[each]) for each in scores]
        assert sizes == [expected] * 2 and torch.equal(*map(torch.stack, scores))
        prompts = continued(texts[0])


def swap_rows(weight):
    weight.data[[5, 17]] = weight.data[[17, 5]]


def in_inference_mode(model):
    with torch.inference_mode():
        model.model.layers[0].input_layernorm.weight.data[3] += 1


def merge_an_adapter(model):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    assert peft.get_peft_model(model, config).merge_and_unload() is model


CHANGES = {
    "a state dict": lambda model: model.load_state_dict(build("cpu").state_dict()),
    "one weight, through NumPy": lambda model: model.model.layers[0].mlp.up_proj.weight.numpy().put(7, 2.0),
    "rows that trade places": lambda model: swap_rows(model.model.embed_tokens.weight),
    "a norm, in inference mode": in_inference_mode,
    "a merged adapter": merge_an_adapter,
    "quantization": lambda model: quantize_(model, "w8a16"),
    "the cache's format": lambda model: setattr(model, "infiniops_kv_cache", "int8"),
    "the rotary frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "the rotary scale": lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_reused_after_a_change_to(change):
    model = build("cpu")
    text = hf.generate(model, PROMPTS[:1], 4)
    CHANGES[change](model)
    assert computed_for(model, continued(text)) == 13


def test_the_embedding_of_a_generated_token_is_watched_too():
    model, text = build("cpu"), torch.tensor([[5, 17, 80, 70, 71, 72]])
    hf.generate(model, text[:, :3], 3, logits_processor=[forcing(text)])
    model.model.embed_tokens.weight.data[70, 0] += 1
    assert computed_for(model, continued(text)) == 9


def test_a_quantized_model_is_reused_until_its_scales_change():
    model = build("cpu", config="w4a16")
    model.infiniops_kv_cache = "int8"
    prompts = continued(hf.generate(model, PROMPTS[:1], 4))
    assert computed_for(model, prompts) == 4
    model.model.layers[0].self_attn.v_proj.weight_scales.mul_(2)
    assert computed_for(model, continued(prompts)) == 16


def test_a_call_under_an_adapter_neither_reads_nor_changes_the_text():
    model = build("cpu")
    prompts = continued(hf.generate(model, PROMPTS[:1], 4))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    prompts = assert_has_the_logits_of(adapted, adapted, prompts)
    assert_has_the_logits_of(adapted.unload(), model, continued(prompts))


def test_weights_that_change_during_a_call_spoil_its_text():
    model = build("cpu")
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    text = hf.generate(model, PROMPTS[:1], 4, streamer=Mock(put=lambda tokens: weight.mul_(1.5)))
    assert computed_for(model, continued(text)) == 13


@pytest.mark.parametrize("where", ["prefill", "decode"])
def test_a_call_that_is_interrupted_leaves_no_text(monkeypatch, where):
    chunks_of_size(monkeypatch, 4)
    model, usual = build("cpu"), getattr(generation.sequences.Sequences, where)
    text = hf.generate(model, PROMPTS[:1], 4)

    def interrupted(*args):
        usual(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation.sequences.Sequences, where, interrupted)
        patch.setattr(decoder_of(model), "_step", None)
        hf.generate(model, PROMPTS[:1].flip(1), 4)
    assert computed_for(model, continued(text)) == 13


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_text_survives_growth_within_a_call_and_between_calls(monkeypatch, model_type):
    monkeypatch.setattr(generation.decoder, "_CAPACITY_BUCKET", 16)
    model = build("cpu", model_type, **FAMILIES[model_type])
    text = hf.generate(model, PROMPTS, 30, logits_processor=[forcing(continued(PROMPTS, 30))])
    assert decoder_of(model)._sequences.capacity == 48
    assert computed_for(model, continued(text, 20)) == 2 * 21
    assert decoder_of(model)._sequences.capacity == 64


@pytest.mark.parametrize(("ahead", "fed"), [(set(), 3), ({"cpu"}, 4)])
def test_the_text_has_the_tokens_that_were_fed_and_not_the_padding_of_a_stopped_sequence(monkeypatch, ahead, fed):
    monkeypatch.setattr(generation.token_loop, "_RUNS_AHEAD", ahead)
    model, answers = build("cpu", pad_token_id=1), torch.tensor([[7, 8, 8, 50, 9, 9], [7, 50, 8, 8, 9, 9]])
    prompts = torch.randint(2, 50, (2, 5))
    text = hf.generate(model, prompts, 6, eos_token_id=50, logits_processor=[forcing(torch.cat([prompts, answers], 1))])
    assert text[:, 5:].tolist() == [[7, 8, 8, 50], [7, 50, 1, 1]]
    model.generation_config.pad_token_id = 0
    assert computed_for(model, continued(text)) == (7 - fed) + (7 - 2)


def test_threads_that_chat_with_one_model_get_the_serial_results():
    model, together = build("cpu"), Barrier(3)
    turns = torch.randint(1, 99, (3, 4, 1, 3))
    turns[:, 0] = turns[0, 0]

    def chat(model, messages, wait=lambda: None):
        text = messages[0, :, :0]
        for message in messages:
            wait()
            text = hf.generate(model, torch.cat([text, message], dim=1), 3, logits_processor=[scores := Scores()])
        return torch.stack(scores)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda messages: chat(model, messages, lambda: together.wait(60)), turns))
    for result, messages in zip(results, turns, strict=True):
        assert relative_error(result, chat(deepcopy(model), messages)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_checksum_sees_each_element_of_any_view(dtype):
    whole = torch.ones(270, 131, dtype=dtype)
    for view in (whole, whole.T, whole[1:, 1:], whole[3, 5], whole[2].expand(4, -1), whole[::2, ::3]):
        for corner in (0, -1):
            before = checksum([whole[:0], view])
            assert torch.equal(before, checksum([view]))
            view[(corner,) * view.ndim] += 1
            assert not torch.equal(before, checksum([view]))
