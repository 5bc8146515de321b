"""The fused forward pass, compared with the eager `generate` of `transformers`."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers
from nn.test_join import places
from tiny_models import (
    FUSED,
    PROMPTS,
    SLIDING,
    assert_generates_as_transformers,
    build,
    decoder_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from infiniops import QuantizationConfig, W4Weight, capture, generation, hf, quantize_
from infiniops.models.forward.block_input import BlockInput
from infiniops.nn import LinearW4, QuantizedLinear, join_projections_


@contextmanager
def prefilled(model, prompts):
    batch, length = prompts.shape
    with generation.decoder.Decoder.borrowed(model, batch, length, length + 2) as decoder:
        decoder.prefill(prompts)
        yield decoder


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


def attention_operators(device):
    return ["rotate_and_cache", "attention_decode"] if device == "cpu" else ["rotate_and_attend"]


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
        ("llama", QuantizationConfig("nvfp4"), "linear"),
        ("qwen2", QuantizationConfig("w8a8", kv_cache="fp8"), "linear_w8a8i8"),
        ("qwen3", QuantizationConfig("fp8"), "linear_fp8"),
    ],
)
def test_a_step_runs_five_or_six_operators_for_each_layer_and_ten_more(device, model_type, config, gemm):
    model = build(device, model_type, config, torch.bfloat16)
    with prefilled(model, PROMPTS[:1].repeat(2, 1)) as decoder, torch.inference_mode(), Kernels() as kernels:
        decoder._sequences.decode()
    layer = Counter({"add_rms_norm_linear": 2, gemm: 2}) + Counter(attention_operators(device))
    # The first norm has nothing to add, so it and its GEMM stay apart. The last one is fused with the head.
    embedding = "index" if device == "cuda" else "embedding"
    rest = ["add_", "index", embedding, "add_rms_norm", gemm, "max", "max", "gather", "add", "ne"]
    assert +kernels.counts == layer + layer + Counter(rest)


@FUSED
@pytest.mark.parametrize(
    ("scheme", "change"),
    [
        ("w8a8", lambda layer: setattr(layer, "symmetric_input", False)),
        ("w8a8", lambda layer: setattr(layer, "input_scale", layer.weight_scale.new_full((1,), 0.5))),
        ("fp8", lambda layer: setattr(layer, "input_limit", 0.1)),
        ("fp8", lambda layer: setattr(layer, "weight_scale", layer.weight_scale[:1])),
    ],
)
def test_a_layer_with_an_option_of_its_own_is_not_fused_with_the_norm(device, scheme, change):
    layer = QuantizedLinear.from_float(torch.nn.Linear(128, 32, device=device).half(), scheme)
    change(layer)
    norm = SimpleNamespace(weight=torch.ones(128, device=device), variance_epsilon=1e-6)
    residual, update = torch.randn(2, 1, 128, device=device).half()
    expected = layer(BlockInput(norm, residual, update).normed)
    assert torch.equal(BlockInput(norm, residual, update).through(layer), expected)


@FUSED
def test_layers_that_cannot_join_are_called_one_by_one(device):
    model = build(device, config=QuantizationConfig("w4a16", overrides={"k_proj": QuantizationConfig("w4a16", 32)}))
    assert_generates_as_transformers(model)
    assert len(decoder_of(model)._fused._joined) == 2


@FUSED
def test_loading_a_state_dict_in_place_can_undo_a_join(device):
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
def test_a_class_that_is_given_another_familys_forward_is_not_fused(monkeypatch, device):
    model = build(device)
    monkeypatch.setattr(type(model.model.norm), "forward", Olmo2RMSNorm.forward)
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
def test_generating_moves_no_weight_that_a_graph_reads(tmp_path, device):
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
    hf.generate(model, PROMPTS, 1 if device == "cpu" else 3)  # A trace would keep its operands alive.
    joined = [weakref.ref(layer) for layer in decoder_of(model)._fused._joined.values()]
    quantize_(model, "w8a8")
    gc.collect()
    assert [layer() for layer in joined] == [None] * 4
