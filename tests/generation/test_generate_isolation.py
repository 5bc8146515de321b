"""`hf.generate` changes nothing that others share, and replays nothing that may have changed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial, wraps
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch
from support import DEFAULT_DISPATCH
from tiny_models import (
    BOTH_PASSES,
    PROMPTS,
    WITH_LOGITS,
    build,
    forcing,
    reference,
)
from transformers.models.llama import modeling_llama

from infiniops import generation, hf


def assert_follows(model, change):
    """After the change, each token is the best one of `model.generate`, or on a GPU ties with it within rounding."""
    before = hf.generate(model, PROMPTS, 8)
    change()
    after = hf.generate(model, PROMPTS, 8)
    logits = torch.stack(reference(model, count=8, logits_processor=[forcing(after)], **WITH_LOGITS).logits, dim=1)
    shortfall = logits.amax(dim=2) - logits.gather(2, after[:, 6:, None])[..., 0]
    assert shortfall.max() <= (0.01 if after.is_cuda else 0)
    assert not torch.equal(after, before)


def set_to_numpy(attention, scaling):
    attention.scaling = None
    attention.scaling = np.float64(scaling)


class Scaled(torch.nn.Linear):
    factor = 1

    def forward(self, x):
        return self.factor * super().forward(x)


@BOTH_PASSES
@pytest.mark.parametrize(
    "kind", ["hook", "global hook", "forward", "class", "method", "function", "partial", "torch", "attention"]
)
def test_python_that_reads_a_variable_is_never_replayed(monkeypatch, request, device, kind):
    model = build(device)
    mlp, turn, usual = model.model.layers[0].mlp, modeling_llama.rotate_half, modeling_llama.LlamaMLP.forward
    hf.generate(model, PROMPTS, 2)
    if kind == "hook":
        mlp.register_forward_hook(lambda module, x, y: Scaled.factor * y)
    elif kind == "global hook":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda each, x, y: Scaled.factor * y if each is mlp else y
        )
        request.addfinalizer(hook.remove)
    elif kind == "forward":
        mlp.forward = lambda x: Scaled.factor * usual(mlp, x)
    elif kind == "class":
        mlp.down_proj.__class__ = Scaled
    elif kind == "method":
        monkeypatch.setattr(type(mlp), "forward", wraps(usual)(lambda self, x: Scaled.factor * usual(self, x)))
    elif kind == "partial":
        del mlp.act_fn
        mlp.act_fn = partial(lambda x: Scaled.factor * x)
    elif kind == "torch":
        monkeypatch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: Scaled.factor * x)
    elif kind == "attention":
        model.set_attn_implementation("sdpa")
        table = modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping
        monkeypatch.setitem(table, "sdpa", lambda *a, f=table["sdpa"], **k: (Scaled.factor * f(*a, **k)[0], None))
    else:
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: Scaled.factor * turn(x))
    assert_follows(model, partial(monkeypatch.setattr, Scaled, "factor", -3))


@DEFAULT_DISPATCH
def test_a_hooks_python_runs_for_every_token(device):
    model, kept = build(device), []
    model.model.layers[0].register_forward_hook(lambda module, x, y: kept.append(y.cpu()))
    for calls in (1, 2):
        hf.generate(model, PROMPTS, 12)
        assert len(kept) == 12 * calls


@DEFAULT_DISPATCH
def test_an_adapters_scale_is_read_in_every_call(device):
    model = build(device)
    wrapped = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=64)
    )
    for each, scale in ((wrapped, 0), (model, 1)):
        assert_follows(each, partial(model.model.layers[0].mlp.down_proj.set_scale, "default", scale))


@BOTH_PASSES
def test_a_change_to_a_module_or_a_config_is_never_hidden_by_a_recording(device):
    model = build(device, "mistral", sliding_window=None, num_hidden_layers=3)
    layers = model.model.layers
    assert_follows(model, lambda: setattr(layers[0].self_attn, "scaling", 2.0))
    for scaling in (0.1, 1.0, 0.01):  # Each value may get the address of the one before it.
        assert_follows(model, partial(set_to_numpy, layers[1].self_attn, scaling))
    assert_follows(model, lambda: setattr(model.config, "sliding_window", 3))
    assert_follows(model, lambda: model.model.rotary_emb.inv_freq.mul_(3))
    assert_follows(
        model, lambda: setattr(layers[0].self_attn.o_proj.weight, "data", layers[0].self_attn.o_proj.weight.T)
    )
    assert_follows(model, lambda: setattr(layers[0].mlp, "act_fn", torch.nn.Tanh()))
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(hf.generate(model, PROMPTS, 8), reference(model, count=8))


@BOTH_PASSES
def test_the_model_is_an_ordinary_one_in_the_middle_of_a_call(device):
    model, prompts = build(device), PROMPTS.to(device)
    logits, tokens, config = (
        model(prompts, attention_mask=prompts != 0).logits,
        reference(model, count=3),
        deepcopy(vars(model.config)),
    )

    def meanwhile(new):
        assert vars(model.config) == config
        assert torch.equal(model(prompts, attention_mask=prompts != 0).logits, logits)
        assert torch.equal(hf.generate(model, PROMPTS.flip(0), 3), tokens.flip(0))

    streamer = Mock(put=Mock(side_effect=meanwhile))
    assert torch.equal(hf.generate(model, PROMPTS, 3, streamer=streamer), tokens)
    assert streamer.put.call_count == 4


LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "original_max_position_embeddings": 16, "factor": 4.0}


@BOTH_PASSES
@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 4.0}, {"rope_type": "longrope"} | LONGROPE])
def test_a_rotary_embedding_that_rewrites_itself_is_not_shared_between_calls(device, rope):
    model, long = build(device, rope_parameters=rope, max_position_embeddings=16), torch.randint(1, 99, (1, 40))
    expected = [reference(deepcopy(model), prompts, 6) for prompts in (PROMPTS, long)]
    frequencies, inside = model.model.rotary_emb.inv_freq.clone(), []
    streamer = Mock(put=lambda new: inside.append(hf.generate(model, PROMPTS, 6)))
    assert torch.equal(hf.generate(model, long, 6, streamer=streamer), expected[1])
    assert all(torch.equal(each, expected[0]) for each in inside)
    hf.generate(model, long, 1)
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


@DEFAULT_DISPATCH
@pytest.mark.parametrize("shared", [False, True])
def test_threads_that_record_and_sample_get_the_serial_results(device, shared):
    models = [build(device, each, "w4a16") for each in ("llama", "gemma2", "qwen3")]
    models, rounds, done = models[:1] * 3 if shared else models, 20 if device == "cuda" else 3, threading.Event()

    def serve(model):
        """Each change of the batch size records the step again."""
        calls = [(PROMPTS[: 1 + index % 2], {"temperature": index % 3, "seed": index}) for index in range(rounds)]
        return [hf.generate(model, prompts, 6, **settings).tolist() for prompts, settings in calls]

    def draw():
        while not done.wait(0.001):
            assert torch.multinomial(torch.rand(9, device=device), 1).item() < 9

    serial = list(map(serve, models))
    with ThreadPoolExecutor(4) as pool:
        drawing = pool.submit(draw)
        try:
            assert list(pool.map(serve, models)) == serial
        finally:
            done.set()
        drawing.result()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@BOTH_PASSES
@pytest.mark.parametrize("stop", range(1, 7))
def test_an_interrupt_in_any_forward_pass_leaves_nothing_behind(monkeypatch, device, stop):
    model, passes, argmax = build(device), iter(range(1, 99)), generation.sequences.argmax

    def interrupted(*args, **kwargs):
        if next(passes) == stop:
            raise KeyboardInterrupt
        return argmax(*args, **kwargs)

    monkeypatch.setattr(generation.sequences, "argmax", interrupted)
    with pytest.raises(KeyboardInterrupt):
        for length in range(1, 9):
            hf.generate(model, PROMPTS[: 1 + length % 2], 3)
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
    assert not torch.is_inference_mode_enabled()
    assert torch.equal(hf.generate(model, PROMPTS, 8), reference(model, count=8))
