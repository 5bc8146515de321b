"""The token loop and its decoder: stopping, sampling, recorded prefills and the growth of the caches."""

from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
from support import DEFAULT_DISPATCH, relative_error
from tiny_models import (
    BOTH_PASSES,
    FUSED,
    PROMPTS,
    Scores,
    assert_generates_as_transformers,
    assert_greedy,
    build,
    decoder_of,
    forcing,
)

from infiniops import QuantizationConfig, generation, hf
from infiniops.generation.sampling import argmax


@FUSED
def test_short_prompts_share_a_recorded_prefill_and_long_ones_need_none(monkeypatch, device):
    monkeypatch.setitem(generation.decoder._RECORDED_PROMPT_TOKENS, "cpu", 256)
    model = build(device, "mistral", sliding_window=70)
    for prompts in (PROMPTS, PROMPTS[:, 2:], torch.randint(1, 99, (2, 75)), torch.randint(1, 99, (2, 135))):
        assert_generates_as_transformers(model, prompts, 3)
    assert list(decoder_of(model)._prefills) == [64, 192]


@BOTH_PASSES
@pytest.mark.parametrize(
    ("kv_cache", "dtype", "error"), [("int8", torch.int8, 0.05), ("fp8", torch.float8_e4m3fn, 0.2)]
)
def test_decoding_uses_the_configs_kv_cache_format(device, kv_cache, dtype, error):
    model = build(device, "qwen3", QuantizationConfig("w4a16", kv_cache=kv_cache))
    scores = Scores()
    tokens = hf.generate(model, PROMPTS[:1], 6, logits_processor=[scores])
    assert [layer.cache.keys.dtype for layer in decoder_of(model)._caches.layers.values()] == [dtype] * 2
    assert 0 < relative_error(scores[-1], model(tokens[:, :-1]).logits[:, -1]) < error
    model.infiniops_kv_cache = None
    assert_generates_as_transformers(model)


@DEFAULT_DISPATCH
def test_running_a_step_ahead_changes_no_stopping_padding_or_streaming(monkeypatch, device):
    monkeypatch.setattr(generation.token_loop, "_RUNS_AHEAD", {"cpu", "cuda"})
    model = build(device)
    endless = hf.generate(model, PROMPTS, 12).cpu()
    assert_greedy(model, endless.to(device), PROMPTS)
    for first, second in [(0, 0), (0, 1), (2, 6), (10, 3), (11, 11)]:
        stops, streamer = torch.stack([endless[0, 6 + first], endless[1, 6 + second]]), Mock()
        model.generation_config.eos_token_id = stops.tolist()
        ended = torch.isin(endless[:, 6:], stops).int()
        valid = ended.cumsum(dim=1) - ended == 0
        expected = torch.cat([PROMPTS, (endless[:, 6:] * valid)[:, valid.any(dim=0)]], dim=1)
        tokens = hf.generate(model, PROMPTS, 12, attention_mask=PROMPTS != 0, streamer=streamer)
        assert torch.equal(tokens.cpu(), expected)
        assert torch.equal(torch.column_stack([call.args[0] for call in streamer.put.call_args_list]), expected)


@BOTH_PASSES
@pytest.mark.parametrize("sampling", [{}, {"top_k": None}, {"top_k": 5}, {"top_p": 0.9}])
def test_nan_logits_raise_at_any_step_of_a_sequence_that_has_not_stopped(monkeypatch, device, sampling):
    monkeypatch.setattr(generation.token_loop, "_RUNS_AHEAD", {"cpu", "cuda"})
    model, streamer = build(device, tie_word_embeddings=False), Mock()
    run = partial(hf.generate, model, PROMPTS, 5, temperature=1e-9 if sampling else 0, **sampling)
    sound = run().cpu()
    first = int(sound[0, 6])
    assert first not in [*PROMPTS.flatten(), *sound[1]]
    model.model.embed_tokens.weight[first] = torch.nan
    with pytest.raises(RuntimeError, match="the logits are NaN"):
        run(streamer=streamer)
    assert streamer.put.call_count == 2
    model.generation_config.eos_token_id = first
    sound[0, 7:] = 0
    assert torch.equal(run().cpu(), sound)
    model.lm_head.weight[70] = torch.nan
    with pytest.raises(RuntimeError, match="the logits are NaN"):
        run()


@FUSED
def test_the_last_slot_of_the_cache_is_the_last_one_written(device):
    model, prompts = build(device), torch.randint(1, 99, (1, 254))
    assert_generates_as_transformers(model, prompts, 2)
    assert decoder_of(model)._sequences.capacity == 256


@pytest.mark.gpu
def test_decoding_synchronizes_only_through_events():
    model, decode = build("cuda", config="w4a16"), generation.decoder.Decoder.decode
    model.generation_config.eos_token_id = 1000
    hf.generate(model, PROMPTS, 3)
    modes = iter(["error"] * 6 + ["default"])

    def watched(decoder):
        torch.cuda.set_sync_debug_mode(next(modes))
        return decode(decoder)

    try:
        with patch.object(generation.decoder.Decoder, "decode", watched):
            tokens = hf.generate(
                model, PROMPTS, 8, temperature=1.0, top_p=0.9, repetition_penalty=1.1, seed=0, streamer=Mock()
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.shape == (2, 14)


@DEFAULT_DISPATCH
@pytest.mark.parametrize("vocabulary", [1, 99, 768, 128256])
def test_argmax_takes_the_first_of_a_tie(device, vocabulary):
    logits = torch.randint(200, (5, vocabulary), device=device).bfloat16()
    argmax(logits, out=(tokens := torch.empty(5, dtype=torch.int64, device=device)))
    assert torch.equal(tokens, logits.argmax(dim=1))


@BOTH_PASSES
@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_caches_grow_with_the_text_and_past_a_window(monkeypatch, device, kv_cache):
    model, runs = build(device, "mistral", sliding_window=40), {}
    model.infiniops_kv_cache, text = kv_cache, torch.randint(1, 99, (2, 70))
    for step in (16, 256):
        monkeypatch.setattr(generation.decoder, "_CAPACITY_BUCKET", step)
        hf.generate(model, PROMPTS, 64, logits_processor=[runs.setdefault(step, Scores()), forcing(text)])
        assert generation.decoder._decoders.pop(model)._sequences.capacity == max(step, 80)
    assert relative_error(torch.stack(runs[16]), torch.stack(runs[256])) < (5e-3 if device == "cuda" else 1e-5)


@BOTH_PASSES
def test_a_large_max_new_tokens_does_not_enlarge_the_caches(device):
    model = build(device)
    first = hf.generate(model, PROMPTS[:1], 1)
    assert torch.equal(hf.generate(model, PROMPTS[:1], 10**9, eos_token_id=int(first[0, -1])), first)
    assert decoder_of(model)._sequences.capacity == 512
