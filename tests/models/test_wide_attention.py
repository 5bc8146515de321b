"""DeepSeek's latent attention and Gemma 4's wide heads and shared caches, in our token loop."""

from copy import deepcopy

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8
from tiny_mixtures import with_weights_of
from tiny_models import (
    GEMMA_4,
    LATENT,
    OURS,
    PROMPTS,
    assert_has_the_logits_of,
    build,
    chunks_of_size,
    decoder_of,
)

from infiniops import QuantizationConfig, quantize_
from infiniops.runtime.capture import Graph

YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 8}
SPARSE = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SPARSE |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
FULL_WIDTH = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "initializer_range": 0.05}
WIDE_GEMMA = {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1}


def deepseek(device="cpu", model_type="deepseek_v3", **settings):
    return build(device, model_type, **LATENT | SPARSE | settings)


def caches_of(model):
    return list(dict.fromkeys(layer.cache for layer in decoder_of(model)._caches.layers.values()))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": YARN, "max_position_embeddings": 32},
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ],
)
def test_the_absorbed_form_caches_only_the_latent_and_the_rotary_key(settings):
    model = deepseek(**settings)
    assert_has_the_logits_of(model, model)
    assert [[each.shape[2:] for each in cache.buffers()] for cache in caches_of(model)] == [[(1, 40)]] * 2


@DEFAULT_DISPATCH
@pytest.mark.parametrize("kv_cache", [None, "fp8"])
def test_a_latent_cache_of_deepseeks_width_is_decoded_by_a_recorded_step(device, kv_cache):
    model = deepseek(device, dtype=torch.bfloat16, first_k_dense_replace=2, **FULL_WIDTH)
    exact, model.infiniops_kv_cache = deepcopy(model).float(), kv_cache
    assert_has_the_logits_of(model, exact, error=0.06 if kv_cache else 0.02)
    assert {(each.keys.shape[3], each.keys.dtype) for each in caches_of(model)} == {
        (576, FP8 if kv_cache else model.dtype)
    }
    assert isinstance(decoder_of(model)._step, Graph)


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("deepseek_v3", "w4a16"), ("deepseek_v3", "nvfp4"), ("deepseek_v2", "w8a16")]
)
def test_a_quantized_kv_b_proj_is_absorbed_and_follows_its_weight(model_type, scheme):
    floats = deepseek(model_type=model_type)
    model, other = (quantize_(each, scheme) for each in (deepcopy(floats), deepseek(model_type=model_type)))
    assert_has_the_logits_of(model, with_weights_of(floats, model))
    step = decoder_of(model)._step
    for layer, source in zip(model.model.layers, other.model.layers, strict=True):
        layer.self_attn.kv_b_proj.load_state_dict(source.self_attn.kv_b_proj.state_dict())
    assert_has_the_logits_of(model, with_weights_of(floats, model))
    assert decoder_of(model)._step is step and isinstance(step, Graph)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8_block"])
def test_absorbing_leaves_the_latent_unrounded_under_a_scheme_that_quantizes_activations(scheme):
    floats = deepseek()
    others = [name for name, each in floats.named_modules() if type(each) is torch.nn.Linear and "kv_b" not in name]
    model = quantize_(deepcopy(floats), QuantizationConfig(scheme, ignore=[*others, "experts"]))
    assert model.model.layers[0].self_attn.kv_b_proj.scheme == scheme
    assert_has_the_logits_of(model, with_weights_of(floats, model))


def test_latent_attention_that_the_absorbed_form_would_get_wrong_falls_back(which_loop):
    model = quantize_(deepseek(), QuantizationConfig("w8a16", kv_cache="int8"))
    assert_has_the_logits_of(model, model)
    assert "an int8 cache" in which_loop()
    model = deepseek()
    model.model.layers[1].self_attn.kv_b_proj = torch.nn.Linear(32, 160)
    assert_has_the_logits_of(model, model)
    assert "cannot be absorbed" in which_loop()


@DEFAULT_DISPATCH
def test_gemma_4_has_heads_of_two_widths_and_layers_that_share_a_cache(device):
    model = build(device, "gemma4_text", dtype=torch.bfloat16, **GEMMA_4 | WIDE_GEMMA, initializer_range=0.05)
    for layer in model.model.layers:  # Gemma 4 does not scale its logits, so random wide heads would magnify rounding.
        layer.self_attn.q_norm.weight /= 16
    assert_has_the_logits_of(model, deepcopy(model).float(), PROMPTS[:1], error=0.04)
    assert [cache.keys.shape[2:] for cache in caches_of(model)] == [(2, 256), (1, 512)]
    assert isinstance(decoder_of(model)._step, Graph)


@pytest.mark.parametrize("size", [2, 64])
def test_gemma_4_with_experts_and_a_cap_on_its_logits(monkeypatch, which_loop, size):
    chunks_of_size(monkeypatch, size)
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    model = build("cpu", "gemma4_text", "w8a16", **GEMMA_4 | experts, final_logit_softcapping=3.0)
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert_has_the_logits_of(model, model, prompts)
        assert OURS in which_loop() and isinstance(decoder_of(model)._step, Graph)
