"""Loading quantized checkpoints. INFINIOPS_TEST_CHECKPOINTS may name a folder of more: see docs/reference.md."""

import json
import os
import pickle
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import packers
import pytest
import torch
from mock_hub import serving
from packers import (
    AWQ,
    DOWN,
    FLOAT8,
    FORMATS,
    GPTQ,
    IDS,
    INT4,
    STATIC,
    change_tensors,
    checkpoint,
    compressed,
)
from safetensors.torch import load_file, save_file
from support import DEFAULT_DISPATCH, FP8, relative_error
from transformers.pytorch_utils import Conv1D

from infiniops import QuantizationConfig, hf
from infiniops.nn import LinearW4, LinearW8A8, QuantizedLinear

LOGIT_ERRORS = {"w4a16": 0.002, "w4a8": 0.02, "w8a8": 0.02, "fp8": 0.06, "fp8_block": 0.06}
LOGIT_ERRORS |= dict.fromkeys(["w8a16", "fp8a16", "mxfp4", "nvfp4"], 0.002)
"""These bounds are for float32, in which a GPU multiplies in tf32."""
GIVEN = os.environ.get("INFINIOPS_TEST_CHECKPOINTS")


def assert_same_model(model, expected, error=0.002):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)}
    assert len(layers) >= 4
    for name, layer in layers.items():
        original = expected.get_submodule(name)
        assert torch.equal(layer.dequantize().cpu(), original.weight.T if type(original) is Conv1D else original.weight)
    assert relative_error(model(IDS.to(model.device)).logits, expected(IDS).logits) < error


@DEFAULT_DISPATCH
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_loads_exactly(tmp_path, device, format):
    expected, scheme = checkpoint(tmp_path, format), FORMATS[format][0]
    model = hf.load(tmp_path, device=device, dtype=torch.float32)
    assert QuantizationConfig.load(tmp_path).scheme == scheme
    assert model.get_submodule(DOWN).scheme == scheme
    assert getattr(model.get_submodule(DOWN), "activation", None) == ("int8" if scheme == "w4a8" else None)
    # A static scale is not fitted to these activations.
    assert_same_model(model, expected, 0.2 if "static" in format else LOGIT_ERRORS[scheme])


def as_fp8(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def with_own_zero_point(x):
    scale = (x.amax(1, keepdim=True) - x.amin(1, keepdim=True)) / 255
    zero = (-128 - x.amin(1, keepdim=True) / scale).round()
    return (((x / scale).round() + zero).clamp(-128, 127) - zero) * scale


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("format", "rounded"),
    [
        ("ct-int8-static", lambda x: (32 * x).round().clamp(-128, 127) / 32),
        ("ct-int8-static-asymmetric", lambda x: (32 * x).round().clamp(-108, 147) / 32),
        ("ct-int8-asymmetric", with_own_zero_point),
        ("ct-fp8-static", partial(as_fp8, scale=1 / 32)),
        ("fp8-static", partial(as_fp8, scale=1 / 32)),
        ("fbgemm", partial(as_fp8, scale=6 / 448)),
    ],
)
def test_activations_are_quantized_as_the_checkpoint_says(tmp_path, device, format, rounded):
    weight, x = checkpoint(tmp_path, format).get_submodule(DOWN).weight, 7 * torch.randn(5, 320) + 2
    layer = hf.load(tmp_path, device=device).get_submodule(DOWN)
    for each in (layer, pickle.loads(pickle.dumps(layer)).half()):
        assert relative_error(each(x.to(device)), rounded(x) @ weight.T) < (0.003 if device == "cuda" else 1e-5)


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    "format", ["gptq-act-order", "ct-int8-static-asymmetric", "ct-fp8-static", "fbgemm", "gptq-8-act-order", "ct-nvfp4"]
)
def test_a_checkpoint_generates_what_its_forward_pass_picks(tmp_path, device, format):
    checkpoint(tmp_path, format)
    model = hf.load(tmp_path, device=device, dtype=torch.float32)
    tokens = hf.generate(model, IDS, 6)[0].to(device)
    logits = model(tokens[None]).logits[0, -7:-1]
    assert (logits.amax(dim=1) - logits.gather(1, tokens[-6:, None])[:, 0]).max() < 0.05


@pytest.mark.parametrize(
    "model_type", ["qwen2", "qwen3", "mistral", "phi3", "gemma", "gemma2", "gpt2", "opt", "gpt_neox", "falcon"]
)
def test_other_architectures_load(tmp_path, model_type):
    expected = checkpoint(tmp_path, "gptq", model_type, tie_word_embeddings=model_type != "gpt_neox")
    model = hf.load(tmp_path, device="cpu")
    assert_same_model(model, expected)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == expected.config.tie_word_embeddings


def test_tensors_that_transformers_renames_load(tmp_path):
    model, tensors = packers.packed(packers.awq, "opt", tie_word_embeddings=True)
    packers.write(tmp_path, model, {name.removeprefix("model."): each for name, each in tensors.items()}, AWQ)
    assert_same_model(hf.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_head_loads(tmp_path, tied):
    expected = checkpoint(tmp_path, "gptq", head=True, tie_word_embeddings=tied)
    model = hf.load(tmp_path, device="cpu")
    model.tie_weights()
    assert type(model.lm_head) is LinearW4
    assert_same_model(model, expected)


def test_a_folder_as_autogptq_writes_it_loads(tmp_path):
    """It has a separate settings file, another name for the weights, zero biases, a tied head and a stray file."""
    model, tensors = packers.packed(partial(packers.gptq, act_order=True), tie_word_embeddings=True)
    tensors |= {f"{DOWN}.bias": torch.zeros(128).half(), "lm_head.weight": model.lm_head.weight.clone()}
    packers.write(tmp_path, model, tensors, None)
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    (tmp_path / "adapter.safetensors").write_bytes(b"not read")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": true, "sym": false}')
    (tmp_path / "generation_config.json").write_text('{\n"eos_token_id": 7}')
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = hf.load(tmp_path, device="cpu")
    assert_same_model(loaded, model)
    assert loaded.get_submodule(DOWN).bias is None
    assert loaded.generation_config.eos_token_id == 7


def test_early_awq_settings_are_read(tmp_path):
    model, tensors = packers.packed(packers.awq)
    packers.write(tmp_path, model, tensors, None)
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "zero_point": true}')
    assert_same_model(hf.load(tmp_path, device="cpu"), model)
    assert QuantizationConfig.load(tmp_path) == QuantizationConfig(group_size=64)


@pytest.mark.parametrize("format", ["gptq", "ct-int4"])
def test_per_layer_settings_apply(tmp_path, format):
    _, packer, settings = FORMATS[format]
    model, tensors = packers.packed(lambda n, k: packer(n, k, group_size=32 if k == 320 else 64))
    skipped = "model.layers.0.self_attn.o_proj"
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(skipped)}
    tensors[f"{skipped}.weight"] = model.get_submodule(skipped).weight.contiguous()
    if format == "gptq":
        settings = settings | {"group_size": 64, "dynamic": {"-:.*o_proj": {}, "+:.*down": {"group_size": 32}}}
    else:
        narrow = {"targets": ["re:.*down"], "weights": INT4 | {"group_size": 32}}
        settings = settings | {"config_groups": settings["config_groups"] | {"b": narrow}, "ignore": ["re:.*o_proj"]}
    loaded = hf.load(packers.write(tmp_path, model, tensors, settings), device="cpu")
    assert_same_model(loaded, model)
    assert type(loaded.get_submodule(skipped)) is torch.nn.Linear
    config = QuantizationConfig.load(tmp_path)
    assert (config.group_size, config.for_layer(DOWN).group_size, config.for_layer(skipped)) == (64, 32, None)


def shard(folder):
    """Split the weights into two shards, with each layer's tensors in both."""
    tensors, places = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}, {}
    (folder / "model.safetensors").unlink()
    for index in range(2):
        names, file = sorted(tensors)[index::2], f"model-0000{index + 1}-of-00002.safetensors"
        save_file({name: tensors[name] for name in names}, folder / file)
        places |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return places


def test_shards_load_and_a_faulty_one_is_named(tmp_path):
    expected, places = checkpoint(tmp_path, "awq"), shard(tmp_path)
    assert_same_model(hf.load(tmp_path, device="cpu"), expected)
    second, index = tmp_path / "model-00002-of-00002.safetensors", tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places | {"model.extra": second.name}}))
    with pytest.raises(ValueError, match=f"model.extra is missing from {second.name}"):
        hf.load(tmp_path)
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{second.name} is cut off"):
        hf.load(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {second.name}"):
        hf.load(tmp_path)
    index.write_text(json.dumps({"weight_map": {"model.extra": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="not a safetensors file beside it"):
        hf.load(tmp_path)
    index.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        hf.load(tmp_path)


def test_a_sharded_checkpoint_loads_from_the_hub(tmp_path):
    expected, _ = checkpoint(tmp_path, "ct-int4"), shard(tmp_path)
    with serving(tmp_path / "cache") as hub:
        hub.push(tmp_path)
        model = hf.load("someone/model", device="cpu")
    assert_same_model(model, expected)
    assert model.name_or_path == "someone/model"


def test_a_checkpoints_cache_format_is_taken_and_its_cache_scales_are_not(tmp_path):
    model, tensors = packers.packed(packers.compressed_int4)
    tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_proj.output_scale")}
    packers.write(tmp_path, model, tensors, compressed("pack-quantized", INT4, kv_cache_scheme=FLOAT8 | STATIC))
    assert hf.load(tmp_path, device="cpu").infiniops_kv_cache == QuantizationConfig.load(tmp_path).kv_cache == "fp8"


def test_a_config_may_change_only_the_cache_of_a_quantized_checkpoint(tmp_path):
    expected, own = checkpoint(tmp_path, "ct-int8"), QuantizationConfig.load(tmp_path)
    for config in (QuantizationConfig(kv_cache="int8"), replace(own, kv_cache="fp8"), QuantizationConfig("w8a8")):
        model = hf.load(tmp_path, config, device="cpu")
        assert model.infiniops_kv_cache == config.kv_cache
        assert_same_model(model, expected, LOGIT_ERRORS["w8a8"])
    for config in ("w4a16", QuantizationConfig("fp8", kv_cache="fp8"), QuantizationConfig("w8a8", ignore=())):
        with pytest.raises(ValueError, match="already quantized, as w8a8"):
            hf.load(tmp_path, config)


def test_the_name_of_its_scheme_is_a_checkpoints_own_config(tmp_path):
    expected = checkpoint(tmp_path, "ct-w8a16")
    assert_same_model(hf.load(tmp_path, "w8a16", device="cpu"), expected)


def test_only_some_config_groups_may_be_in_act_order(tmp_path):
    model, tensors = packers.packed(lambda n, k: packers.compressed_int4(n, k, act_order=k == 320))
    settings = compressed("pack-quantized", INT4)
    settings["config_groups"]["b"] = {"targets": [DOWN], "weights": INT4 | {"actorder": "group"}}
    assert_same_model(hf.load(packers.write(tmp_path, model, tensors, settings), device="cpu"), model)


def test_gptqs_version_is_the_same_wherever_it_is_given(tmp_path):
    model, tensors = packers.packed(FORMATS["gptq-v2"][1])
    packers.write(tmp_path, model, tensors, GPTQ | {"format": "gptq_v2", "checkpoint_format": None})
    (tmp_path / "quantize_config.json").write_text('{"format": "gptq_v2", "checkpoint_format": "GPTQ_V2"}')
    assert_same_model(hf.load(tmp_path, device="cpu"), model)
    for name in ("format", "checkpoint_format"):
        (tmp_path / "quantize_config.json").write_text(json.dumps({name: "gptq"}))
        with pytest.raises(ValueError, match=r"disagree on .* gptq and gptq_v2"):
            hf.load(tmp_path)


@pytest.mark.parametrize("cache", [None, FLOAT8 | STATIC])
def test_float_weights_under_settings_that_quantize_none_can_be_quantized(tmp_path, cache):
    model = packers.float_model()
    packers.write(
        tmp_path, model, model.state_dict(), compressed("dense", None, config_groups={}, kv_cache_scheme=cache)
    )
    assert not hf.files.ModelFiles(tmp_path).settings.quantizes_weights
    assert hf.load(tmp_path, device="cpu").infiniops_kv_cache == (cache and "fp8")
    for config, kind in ((None, torch.nn.Linear), ("w4a16", LinearW4), ("w8a8", LinearW8A8)):
        assert type(hf.load(tmp_path, config, device="cpu").get_submodule(DOWN)) is kind


def test_a_config_that_describes_the_layers_is_the_checkpoints_own(tmp_path):
    expected = checkpoint(tmp_path, "ct-int4-rows")
    config = QuantizationConfig(group_size=128, symmetric=True, ignore="*head", overrides={"mlp": {"group_size": 512}})
    assert_same_model(hf.load(tmp_path, config, device="cpu"), expected)
    for change in ({"overrides": None}, {"symmetric": False}, {"scheme": "w4a8"}, {"ignore": ["lm_head", "o_proj"]}):
        with pytest.raises(ValueError, match=r"already quantized.*differs on model\.layers"):
            hf.load(tmp_path, replace(config, **change), device="cpu")


@pytest.mark.parametrize(
    "groups",
    [
        {"a": {"targets": ["FalconLinear"], "weights": INT4}, "b": {"targets": ["Linear"], "weights": {"num_bits": 4}}},
        {"a": {"targets": ["re:.*Linear"], "weights": INT4}},
        {
            "a": {"targets": ["Linear"], "weights": INT4},
            "b": {"targets": ["FalconAttention", "re:.*self_attn$"], "weights": None, "input_activations": FLOAT8},
        },
    ],
)
def test_targets_may_be_classes_or_attention_modules(tmp_path, groups):
    model, tensors = packers.packed(packers.compressed_int4, "falcon")
    packers.write(tmp_path, model, tensors, compressed("pack-quantized", None, config_groups=groups))
    assert_same_model(hf.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize("name", ["bits", "group_size"])
def test_an_unsupported_dynamic_rule_is_refused_only_if_it_matches_a_layer(tmp_path, name):
    model, tensors = packers.packed(packers.gptq)
    packers.write(tmp_path, model, tensors, GPTQ | {"dynamic": {"+:.*vision": {name: 3}}})
    assert_same_model(hf.load(tmp_path, device="cpu"), model)
    with pytest.raises(NotImplementedError, match=f"{DOWN}: {name} = 3"):
        hf.load(packers.write(tmp_path, model, tensors, GPTQ | {"dynamic": {"+:.*down": {name: 3}}}), device="cpu")


@pytest.mark.parametrize("format", ["fp8-tensor", "ct-fp8", "fbgemm"])
def test_dynamic_activations_ignore_a_leftover_input_scale(tmp_path, format):
    checkpoint(tmp_path, format)
    change_tensors(tmp_path, lambda tensors: tensors.update({f"{DOWN}.input_scale": torch.ones(1)}))
    assert hf.load(tmp_path, device="cpu").get_submodule(DOWN).input_scale is None


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("ct-int8-asymmetric", {"symmetric_input": False}),
        ("ct-int8-static", {"static_input": True}),
        ("ct-int8-static-asymmetric", {"static_input": True, "symmetric_input": False}),
        ("fp8-static", {"static_input": True}),
        ("fp8-block", {"block_scales": True}),
        ("fbgemm", {"input_limit": 6.0}),
        ("awq-rows", {"group_size": -1}),
        ("gptq-rows", {"group_size": -1}),
        ("gptq-act-order", {"act_order": True}),
        ("ct-w4a8", {"group_size": 64, "activation": "int8"}),
    ],
)
def test_a_loaded_layers_state_fits_one_built_by_hand(tmp_path, format, options):
    checkpoint(tmp_path, format)
    layer, x = hf.load(tmp_path, device="cpu").get_submodule(DOWN), 7 * torch.randn(5, 320)
    twin = type(layer)(320, 128, bias=False, **options)
    twin.load_state_dict(layer.state_dict())
    assert torch.equal(twin(x), layer(x))
    if "static" in format:
        with pytest.raises(RuntimeError, match="input_scale needs a layer built with static_input=True"):
            type(layer)(320, 128, bias=False).load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.parametrize("format", ["gptq-act-order", "ct-int4", "ct-int8-static-asymmetric", "float"])
def test_loading_to_the_meta_device(tmp_path, format):
    checkpoint(tmp_path, format) if format in FORMATS else packers.float_model().save_pretrained(tmp_path)
    meta, real = (hf.load(tmp_path, None if format in FORMATS else "w4a16", device=each) for each in ("meta", "cpu"))
    assert all(each.is_meta for each in chain(meta.parameters(), meta.buffers()))
    assert [each.shape for each in meta.state_dict().values()] == [each.shape for each in real.state_dict().values()]


@DEFAULT_DISPATCH
@pytest.mark.parametrize("folder", sorted(Path(GIVEN).glob("*/")) if GIVEN else [], ids=lambda path: path.name)
def test_the_given_checkpoints(device, folder):
    expected, model = load_file(folder / "expected.safetensors"), hf.load(folder, device=device, dtype=torch.float32)
    ids, logits = expected.pop("input_ids"), expected.pop("logits")
    assert expected
    for name, weight in expected.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        # compressed-tensors divides by NVFP4's global scale, and we multiply by its reciprocal.
        torch.testing.assert_close(layer.dequantize().cpu(), weight, rtol=2**-22 * (layer.scheme == "nvfp4"), atol=0)
    assert relative_error(model(ids.to(device)).logits, logits) < LOGIT_ERRORS[QuantizationConfig.load(folder).scheme]
