"""The fused forward pass, attention's options and the token loop, against `transformers`' own eager `generate`."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
import transformers
from hf.test_hf import GROUPED, PROMPTS, SIZES, assert_greedy
from nn.test_join import places
from support import DEFAULT_DISPATCH, on, relative_error, target
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infiniops import QuantizationConfig, W4Weight, capture, generation, hf, quantize_
from infiniops.generation.sampling import argmax
from infiniops.models.context_length import max_positions
from infiniops.nn import LinearW4, join_projections_

FUSED_TARGETS = [target("reference", "cpu"), target(None, "cuda")]
FUSED, BOTH_PASSES = on(FUSED_TARGETS), on([*FUSED_TARGETS, target(None, "cpu"), target("nvidia", "cuda")])
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


def build(device, model_type="llama", config=None, dtype=None, **settings):
    """With norms, biases and sinks of their own, so that one taken from the wrong place shows."""
    shape = transformers.AutoConfig.for_model(model_type, **SIZES | GROUPED | settings)
    model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation="eager").eval()
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    model = model.to(device, dtype)
    if config is not None:
        return quantize_(model, config)
    join_projections_(model)
    return model


class Scores(list):
    """A logits processor that keeps each step's."""

    def __call__(self, input_ids, scores):
        self.append(scores.clone())
        return scores


def forcing(text):
    """A logits processor that leaves only the next token of `text`, so that near ties cannot part two runs."""
    return lambda ids, scores: torch.zeros_like(scores).scatter(1, text[:, ids.shape[1], None].to(ids.device), 1)


def decoder_of(model):
    return generation.decoder._decoders[model]


@contextmanager
def prefilled(model, prompts):
    batch, length = prompts.shape
    with generation.decoder.Decoder.borrowed(model, batch, length, length + 2) as decoder:
        decoder.prefill(prompts, torch.arange(length).expand(batch, -1))
        yield decoder


def assert_generates_as_transformers(model, prompts=PROMPTS, count=10):
    tokens = hf.generate(model, prompts, count)
    if tokens.is_cuda:
        assert_greedy(model, tokens, prompts)
    else:
        assert torch.equal(tokens, model.generate(prompts, attention_mask=prompts != 0, max_new_tokens=count))


@FUSED
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 17}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", SLIDING),
        ("qwen3", SLIDING | {"head_dim": 32}),
    ],
)
def test_the_fused_pass_generates_as_transformers(device, model_type, settings):
    model = build(device, model_type, **settings)
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert_generates_as_transformers(model, prompts)
        assert decoder_of(model)._fused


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


class Kernels(TorchDispatchMode):
    """Counts the operators that do more than make a view."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **kwargs or {})


@FUSED
@pytest.mark.parametrize(
    ("model_type", "config", "gemm"),
    [
        ("llama", QuantizationConfig("w4a16"), "linear_w4"),
        ("qwen2", QuantizationConfig("w8a8", kv_cache="fp8"), "linear_w8a8i8"),
        ("qwen3", QuantizationConfig("fp8"), "linear_fp8"),
    ],
)
def test_a_layer_is_nine_operators_and_the_rest_of_a_step_ten(device, model_type, config, gemm):
    model = build(device, model_type, config, torch.bfloat16)
    with prefilled(model, PROMPTS[:1].repeat(2, 1)) as decoder, torch.inference_mode(), Kernels() as kernels:
        decoder._sequences.decode()
    layer = {"add_rms_norm": 2, gemm: 4, "rotate_and_cache": 1, "attention_decode": 1, "silu_mul": 1}
    rest = ["add_", "index_select", "embedding", "add_rms_norm", "mm", "max", "max", "gather", "add", "ne"]
    assert +kernels.counts == Counter(layer) + Counter(layer) + Counter(rest)


@FUSED
def test_layers_that_cannot_join_are_called_one_by_one(device):
    model = build(device, config=QuantizationConfig("w4a16", overrides={"k_proj": QuantizationConfig("w4a16", 32)}))
    assert_generates_as_transformers(model)
    assert len(decoder_of(model)._fused._joined) == 2


@FUSED
def test_a_state_loaded_in_place_may_part_joined_layers(device):
    def shuffled(g_idx):
        codes, scales = torch.randint(16, (160, 64)), 0.05 * torch.rand(160, 2)
        return LinearW4.from_weight(W4Weight.from_codes(codes, scales, group_size=32, g_idx=g_idx)).to(device)

    model, g_idx = build(device), torch.randperm(64) // 32
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = shuffled(g_idx), shuffled(g_idx)
    join_projections_(model)
    for joined in (4, 3):
        assert_generates_as_transformers(model)
        assert len(decoder_of(model)._fused._joined) == joined
        mlp.up_proj.load_state_dict(shuffled(g_idx.flip(0)).state_dict())


@FUSED
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
        lambda layer: setattr(layer, "input_layernorm", torch.nn.Identity()),
    ],
)
def test_an_adapted_model_runs_its_own_forward_pass(device, change):
    model = build(device)
    hf.generate(model, PROMPTS, 2)
    change(model.model.layers[1])
    assert_generates_as_transformers(model)
    assert not decoder_of(model)._fused


@FUSED
def test_a_fused_model_stays_an_ordinary_one(tmp_path, device):
    model, other = build(device), build(device)
    state = deepcopy(model.state_dict())
    tokens = hf.generate(model, PROMPTS, 6)
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    torch.testing.assert_close(saved.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(hf.generate(deepcopy(model), PROMPTS, 6), tokens)
    assert torch.equal(hf.generate(model, PROMPTS, 6), tokens)
    decoder = decoder_of(model)
    model.load_state_dict(other.state_dict())
    assert torch.equal(hf.generate(model, PROMPTS, 6), hf.generate(other, PROMPTS, 6))
    assert decoder_of(model) is decoder


@FUSED
def test_generating_moves_no_weight_from_under_a_graph(tmp_path, device):
    build(device).save_pretrained(tmp_path)
    loaded, x = hf.load(tmp_path, "w8a8", device=device), torch.randn(2, 64, device=device)
    for model, joined in [(loaded, 4), (deepcopy(loaded), 0), (build(device, config="w8a8"), 4)]:
        graph, before = capture(model.model.layers[0].mlp, x), places(model)
        result = graph(x).clone()
        hf.generate(model, PROMPTS, 3)
        assert len(decoder_of(model)._fused._joined) == joined
        assert places(model) == before
        assert torch.equal(graph(x), result)


@FUSED
def test_joined_weights_are_freed_with_their_layers(device):
    model = build(device)
    hf.generate(model, PROMPTS, 1 if device == "cpu" else 3)  # A CPU's recording holds its operands.
    joined = [weakref.ref(layer) for layer in decoder_of(model)._fused._joined.values()]
    quantize_(model, "w8a8")
    gc.collect()
    assert [layer() for layer in joined] == [None] * 4


@FUSED
def test_short_prompts_share_a_recorded_prefill_and_long_ones_need_none(monkeypatch, device):
    monkeypatch.setitem(generation.decoder._RECORDED_PROMPT_TOKENS, "cpu", 256)
    model = build(device, "mistral", sliding_window=70)
    for prompts in (PROMPTS, PROMPTS[:, 2:], torch.randint(1, 99, (2, 100)), torch.randint(1, 99, (2, 129))):
        assert_generates_as_transformers(model, prompts, 3)
    assert list(decoder_of(model)._prefills) == [64, 128]


@BOTH_PASSES
@pytest.mark.parametrize(
    ("kv_cache", "dtype", "error"), [("int8", torch.int8, 0.05), ("fp8", torch.float8_e4m3fn, 0.2)]
)
def test_the_configs_cache_is_the_one_that_decodes(device, kv_cache, dtype, error):
    model = build(device, "qwen3", QuantizationConfig("w4a16", kv_cache=kv_cache))
    scores = Scores()
    tokens = hf.generate(model, PROMPTS[:1], 6, logits_processor=[scores])
    assert [layer.cache.keys.dtype for layer in decoder_of(model)._caches.layers.values()] == [dtype] * 2
    assert 0 < relative_error(scores[-1], model(tokens[:, :-1]).logits[:, -1]) < error
    model.infiniops_kv_cache = None
    assert_generates_as_transformers(model)


@DEFAULT_DISPATCH
def test_tokens_read_a_step_behind_stop_pad_and_stream_the_same(monkeypatch, device):
    monkeypatch.setattr(generation.token_loop, "_RUNS_AHEAD", {"cpu", "cuda"})
    model = build(device)
    endless = hf.generate(model, PROMPTS, 12).cpu()
    assert_greedy(model, endless.to(device), PROMPTS)
    for first, second in [(0, 0), (0, 1), (2, 6), (10, 3), (11, 11)]:
        stops, streamer = torch.stack([endless[0, 6 + first], endless[1, 6 + second]]), Mock()
        model.generation_config.eos_token_id = stops.tolist()
        ended = torch.isin(endless[:, 6:], stops).int()
        live = ended.cumsum(dim=1) - ended == 0
        expected = torch.cat([PROMPTS, (endless[:, 6:] * live)[:, live.any(dim=0)]], dim=1)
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
def test_decoding_never_waits_for_the_gpu_but_through_events():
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
def test_no_memory_is_taken_for_text_that_is_never_written(device):
    model = build(device)
    first = hf.generate(model, PROMPTS[:1], 1)
    assert torch.equal(hf.generate(model, PROMPTS[:1], 10**9, eos_token_id=int(first[0, -1])), first)
    assert decoder_of(model)._sequences.capacity == 512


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
