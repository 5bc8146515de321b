"""Every family gives the tokens of `model.generate`: registered ones in our token loop, the rest by falling back."""

import io
from copy import deepcopy

import pytest
import torch
import transformers
from support import DEFAULT_DISPATCH, relative_error
from tiny_models import (
    GEMMA_4,
    LATENT,
    OURS,
    PROMPTS,
    SIZES,
    Scores,
    assert_has_the_logits_of,
    chunks_of_size,
    decoder_of,
    forcing,
    reference,
)

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.models.registry import FAMILIES, TOKEN_LOOP_TYPES
from infiniops.quantization.kv_cache import _converted

SMALL = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 4, "ffn_dim": 96}
SMALL |= {"word_embed_proj_dim": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "dff": 96}
# Every token takes both experts, so that rounding cannot change the choice.
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 2)
SMALL |= {"num_experts_per_tok": 2, "moe_k": 2, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4, "head_dim": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SCALED = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}


def tiny_settings(config):
    """Shrink the sizes that `config` has. Four layers include each kind of layer in most patterns of windows."""
    small = {name: value for name, value in SMALL.items() if name in vars(config)}
    if not getattr(config, "sliding_window", None):
        small.pop("sliding_window", None)
    if "kv_lora_rank" in vars(config):
        small |= LATENT
    if config.model_type.startswith("gemma4"):
        small |= GEMMA_4
    return SIZES | small | {"num_hidden_layers": 4, "bos_token_id": 1}


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def tiny(device, model_type, **settings):
    usual = transformers.AutoConfig.for_model(model_type)
    if usual.sub_configs:
        parts = {"text_config": tiny_settings(usual.text_config), "vision_config": VISION}
        present = {name: part for name in parts if (part := getattr(usual, name))}
        settings = {name: {"model_type": part.model_type} | parts[name] for name, part in present.items()} | settings
    else:
        settings = tiny_settings(usual) | settings
    has_images = usual.sub_configs or type(usual) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32).eval().requires_grad_(False)
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return model.to(device)


@DEFAULT_DISPATCH
@pytest.mark.parametrize("model_type", sorted(TOKEN_LOOP_TYPES & {*transformers.CONFIG_MAPPING.keys()}))
def test_a_registered_family_has_the_logits_of_transformers(monkeypatch, device, which_loop, model_type):
    chunks_of_size(monkeypatch, 4)
    model = tiny(device, model_type)
    assert_has_the_logits_of(model, model, count=5)
    assert OURS in which_loop()


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("model_type", "settings", "why"),
    [
        ("qwen3_5_text", HYBRID, "architecture"),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 96}, "architecture"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "architecture"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "not causal"),
        ("bloom", {}, "architecture"),
        ("gemma3_text", {"rope_parameters": {"full_attention": SCALED, "sliding_attention": SCALED}}, "fast path"),
        ("llama", {"head_dim": 512}, "fast path"),
        ("llama", {"head_dim": 520}, "values wider than 512"),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 72, "head_dim": 72}, "keys wider than 576"),
        ("llama", {"sliding_window": 8}, "a sliding window that only the mask applies"),
        ("llama", {"is_causal": False}, "not causal"),
        ("llama", {"attention_chunk_size": 8}, "chunks"),
    ],
)
def test_no_architecture_is_refused(device, which_loop, model_type, settings, why):
    model = tiny(device, model_type, **settings)
    assert torch.equal(hf.generate(model, PROMPTS, 6), reference(model, count=6))
    assert why in which_loop()


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.fused_pass])
def test_a_fused_pass_accepts_its_own_family_alone(model_type):
    model = quantize_(tiny("cpu", model_type), "w8a8")
    accepting = [name for name, family in FAMILIES.items() if family.fused_pass and family.fused_pass.accepts(model)]
    assert accepting == [model_type]


@DEFAULT_DISPATCH
def test_images_reach_the_model(device):
    model, prompts = tiny(device, "llava", image_token_index=50), torch.tensor([[5, 50, 50, 50, 50, 9]])
    quantize_(model, "w8a8")
    answers = []
    for image in torch.randn(2, 1, 3, 8, 8):
        answers.append(
            hf.generate(model, prompts, 6, pixel_values=image, output_logits=True, return_dict_in_generate=True)
        )
        assert torch.equal(answers[-1].sequences, reference(model, prompts, 6, pixel_values=image.to(device)))
    assert not torch.equal(answers[0].logits[0], answers[1].logits[0])


@DEFAULT_DISPATCH
@pytest.mark.parametrize(("kv_cache", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
@pytest.mark.parametrize(
    ("model_type", "settings"), [("gemma2", {}), ("qwen3_5_text", HYBRID), ("deepseek_v3", LATENT)]
)
def test_model_generate_keeps_the_configs_8_bit_cache(device, kv_cache, dtype, model_type, settings):
    model = quantize_(tiny(device, model_type, **settings), QuantizationConfig("w4a16", 32, kv_cache=kv_cache))
    model, scores = reloaded(model), [Scores(), Scores(), Scores()]
    text = {"return_dict_in_generate": True, "count": 6}
    output = reference(model, **text, logits_processor=scores[:1])
    cache = reloaded(output[-1])
    assert {layer.keys.dtype for layer in cache.layers if hasattr(layer, "keys")} == {dtype}
    assert reference(model, count=6, num_beams=2).shape == (2, 12)
    hf.generate(model, PROMPTS, 6, logits_processor=[scores[1], forcing(output.sequences)])
    model.infiniops_kv_cache = None
    reference(model, **text, logits_processor=[scores[2], forcing(output.sequences)])
    theirs, ours, unquantized = map(torch.stack, scores)
    assert relative_error(theirs, ours) < (1 if device == "cuda" else 0.2) * relative_error(theirs, unquantized) < 0.3


def test_a_prompt_beside_an_image_that_is_the_models_main_input():
    text = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "bos_token_id": 1, "sep_token_id": 2}
    config = transformers.BlipConfig(text_config=text, vision_config=VISION)
    model, image = transformers.BlipForConditionalGeneration(config).eval(), torch.randn(1, 3, 8, 8)
    for inputs in ({"pixel_values": image, "input_ids": PROMPTS[:1]}, {"pixel_values": image}):
        expected = model.generate(**deepcopy(inputs), max_new_tokens=4)
        assert torch.equal(hf.generate(model, **deepcopy(inputs), max_new_tokens=4), expected)
    assert torch.equal(hf.generate(model, image, 4), expected)


def test_a_config_for_the_decoder_alone_sets_the_cache_of_both_loops():
    model = tiny("cpu", "llama")
    quantize_(model.model, QuantizationConfig("w8a8", kv_cache="int8"))
    hf.generate(model, PROMPTS, 2)
    assert {layer.cache.keys.dtype for layer in decoder_of(model)._caches.layers.values()} == {torch.int8}
    assert reference(model, count=2, return_dict_in_generate=True)[-1].layers[0].keys.dtype == torch.int8


@DEFAULT_DISPATCH
def test_an_8_bit_cache_takes_values_of_no_width(device):
    layer, key = _converted(transformers.DynamicLayer(), "fp8"), torch.ones(1, 1, 3, 8, device=device)
    for _ in range(2):
        keys, values = layer.update(key, key[..., :0])
    torch.testing.assert_close(keys, key.repeat(1, 1, 2, 1))
    assert values.shape == (1, 1, 6, 0)
