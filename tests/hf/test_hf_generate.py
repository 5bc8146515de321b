"""`hf.generate` on loaded checkpoints: its results, its reuse of graphs, and its errors."""

import gc
import weakref
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from support import COMPILED_TARGETS, DEFAULT_DISPATCH, on
from tiny_models import (
    PROMPTS,
    assert_greedy,
    save,
)

import infiniops
from infiniops import hf


@on(COMPILED_TARGETS)
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mistral", "gpt2", "diffllama"])
def test_generate_is_greedy_for_each_padded_prompt(tmp_path, device, model_type):
    model = hf.load(save(tmp_path, model_type), "w4a16", device=device)
    for prompts in (PROMPTS, PROMPTS.flip(0), PROMPTS[:1, :1]):
        tokens = hf.generate(model, prompts, 20, attention_mask=prompts != 0)
        assert torch.equal(tokens[:, :-20].cpu(), prompts)
        assert_greedy(model, tokens, prompts)


def test_leading_pad_ids_are_padding_without_a_mask(tmp_path):
    model = hf.load(save(tmp_path), device="cpu")
    assert_greedy(model, hf.generate(model, PROMPTS, 8), PROMPTS)


def test_stopping_pads_and_streams_as_transformers_does(tmp_path):
    model, streamer = hf.load(save(tmp_path), device="cpu"), Mock()
    endless = hf.generate(model, PROMPTS, 12, attention_mask=PROMPTS != 0)
    model.generation_config.eos_token_id = [int(endless[0, 8]), int(endless[1, 12])]
    tokens = hf.generate(model, PROMPTS, 12, attention_mask=PROMPTS != 0, streamer=streamer)
    assert tokens.shape[1] <= 13
    assert torch.equal(tokens, model.generate(PROMPTS, attention_mask=PROMPTS != 0, max_new_tokens=12))
    assert torch.equal(torch.column_stack([call.args[0] for call in streamer.put.call_args_list]), tokens)
    streamer.end.assert_called_once()
    assert torch.equal(hf.generate(model, PROMPTS, 0), PROMPTS)


@DEFAULT_DISPATCH
def test_sampling(tmp_path, device):
    model = hf.load(save(tmp_path), device=device)

    def sample(**options):
        return hf.generate(model, PROMPTS[:1], 16, **options).tolist()

    assert sample(temperature=2, seed=1) == sample(temperature=2, seed=1) != sample(temperature=2, seed=2)
    plain = {"temperature": 2.0, "top_k": 9, "top_p": 0.75, "seed": 1, "max_new_tokens": 4}
    scalars = {name: (np.float32 if type(value) is float else np.int64)(value) for name, value in plain.items()}
    assert torch.equal(hf.generate(model, PROMPTS, **scalars), hf.generate(model, PROMPTS, **plain))
    assert sample(temperature=2, top_k=1) == sample(temperature=2, top_p=1e-6) == sample()


@DEFAULT_DISPATCH
def test_the_graph_is_reused_until_the_model_changes_and_dies_with_it(tmp_path, device):
    model, graphs = hf.load(save(tmp_path), "w8a8", device=device), 2 if device == "cuda" else 1  # With the prefill's.
    with patch("infiniops.generation.decoder.capture", wraps=infiniops.capture) as capture:
        assert torch.equal(hf.generate(model, PROMPTS, 4), hf.generate(model, PROMPTS, 4))
        assert capture.call_count == graphs
        hf.generate(model.half(), PROMPTS, 4)
        assert capture.call_count == 2 * graphs
    alive = weakref.ref(model.model.layers[0].self_attn)
    del model, capture
    gc.collect(), gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"attention_mask": (PROMPTS != 0).flip(1)}, "padded on the left"),
        ({"input_ids": PROMPTS + 50}, "from 0 to 98"),
        ({"input_ids": PROMPTS[0]}, r"\[B, T\]"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"tempreture": 1.0}, "tempreture"),
        ({"eos_token_id": "3"}, "eos_token_id must be integers"),
        ({"seed": 2**70}, "seed"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_generate_refuses_bad_arguments(tmp_path, options, says):
    with pytest.raises(ValueError, match=says):
        hf.generate(hf.load(save(tmp_path), device="cpu"), **{"input_ids": PROMPTS} | options)


def test_an_argument_of_the_wrong_type_is_named(tmp_path):
    model = hf.load(save(tmp_path), device="cpu")
    for name, value in {"temperature": "1", "top_k": 2.0, "top_p": "a", "seed": 1.5, "max_new_tokens": True}.items():
        with pytest.raises(TypeError, match=f"hf.generate: {name} must be"):
            hf.generate(model, PROMPTS, **{name: value})
    with pytest.raises(TypeError, match="model must be a causal language model, got str"):
        hf.generate(str(tmp_path), PROMPTS)
