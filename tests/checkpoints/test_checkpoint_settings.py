"""A checkpoint's settings decide its arithmetic as they do in the library that wrote it."""

import json
from itertools import permutations

import packers
import pytest
import torch
from packers import AUTO_ROUND, AWQ, DOWN, FORMATS, GPT_OSS, GPTQMODEL_FP8, INT4, MODELOPT, NATIVE_FP8, compressed

from infiniops import QuantizationConfig, hf
from infiniops.checkpoints import StoredLayer, infer_layer, read_layer
from infiniops.config import read_checkpoint_settings


def settings_in(folder, inline, **files):
    for name, keys in ({"config": {"quantization_config": inline}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(keys))
    return read_checkpoint_settings(str(folder), lambda name: folder / name if (folder / name).exists() else None)


def read(settings, parts, shape=(128, 320), name=DOWN):
    return read_layer(settings, StoredLayer(name, name, "Linear", shape, parts), torch.device("cpu"))


@pytest.mark.parametrize(
    "targets",
    [
        ("re:.*down_proj", "re:.*_proj"),
        ("re:.*down_proj", "re:model", "Linear"),
        ("re:.*mlp", DOWN, "re:.*(up|gate)_proj"),
        ("re:.*Linear", "Linear"),
    ],
)
def test_targets_have_the_order_that_compressed_tensors_gives_them(tmp_path, targets):
    from compressed_tensors.quantization import QuantizationConfig as TheirConfig
    from compressed_tensors.quantization import apply_quantization_config

    sizes = dict(zip(targets, (16, 32, 64), strict=False))
    for order in permutations(targets):
        groups = {each: {"targets": [each], "weights": INT4 | {"group_size": sizes[each]}} for each in order}
        keys, model = compressed("pack-quantized", None, config_groups=groups), packers.float_model()
        apply_quantization_config(model, TheirConfig.model_validate(keys), show_progress=False)
        settings = settings_in(tmp_path, keys)
        for name, theirs in model.model.layers[0].mlp.named_modules(prefix="model.layers.0.mlp"):
            if isinstance(theirs, torch.nn.Linear):
                size, shape = theirs.quantization_scheme.weights.group_size, tuple(theirs.weight.shape)
                parts, weight = packers.compressed_int4(*shape, group_size=size)
                assert torch.equal(read(settings, parts, shape, name).dequantize(), weight)
                assert QuantizationConfig.from_checkpoint(settings).for_layer(name).group_size == size


@pytest.mark.parametrize("format", [format for format in FORMATS if "fp4" not in format])
def test_an_implausible_scale_is_refused(tmp_path, format):
    _, packer, keys = FORMATS[format]
    settings, parts = settings_in(tmp_path, keys), packer(128, 320)[0]
    for name in (name for name in parts if "scale" in name):
        scale = parts[name].float() if parts[name].is_floating_point() else 2.0 ** (parts[name].float() - 127)
        one_huge = scale.clone(memory_format=torch.contiguous_format)
        one_huge.view(-1)[-1] = 1e-6 if "inverse" in format else 1e6
        for damaged in (one_huge, 0 * scale, *[1 / scale] * name.startswith(("weight", "scale"))):
            with pytest.raises(ValueError, match=f"{DOWN}.{name} (gives weights of up to|must be positive)"):
                read(settings, parts | {name: damaged})


@pytest.mark.parametrize(
    ("format", "part", "value", "says"),
    [
        ("ct-mxfp4", "weight_scale", 255, "gives weights of up to nan"),
        ("ct-mxfp4", "weight_scale", 160, "gives weights of up to"),
        ("ct-nvfp4", "weight_scale", torch.nan, "holds NaN"),
        ("ct-nvfp4", "weight_scale", -1, "holds NaN or a negative number"),
        ("ct-nvfp4", "weight_global_scale", 0, "must be positive"),
        ("ct-nvfp4", "weight_global_scale", torch.inf, "must be positive and finite"),
        ("ct-nvfp4", "weight_global_scale", 2**-14, "gives weights .* not divided by it"),
        ("modelopt-nvfp4", "weight_scale_2", 2**14, "gives weights .* not multiplied by it"),
    ],
)
def test_an_implausible_fp4_scale_is_refused(tmp_path, format, part, value, says):
    _, packer, keys = FORMATS[format]
    parts = packer(128, 320)[0]
    parts[part].view(-1)[-1] = value
    with pytest.raises(ValueError, match=f"{DOWN}.{part} {says}"):
        read(settings_in(tmp_path, keys), parts)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layers_shape_follows_from_its_tensors(tmp_path, format):
    _, packer, keys = FORMATS[format]
    assert infer_layer(settings_in(tmp_path, keys), DOWN, packer(128, 320)[0]).shape == (128, 320)


def test_an_expert_of_gpt_oss_is_read(tmp_path):
    (parts, weight), settings = packers.mxfp4(128, 320), settings_in(tmp_path, GPT_OSS)
    parts = {"blocks": parts["weight_packed"].view(128, 10, 16), "scales": parts["weight_scale"]}
    assert torch.equal(read(settings, parts).dequantize(), weight)
    config = QuantizationConfig.from_checkpoint(settings)
    assert config.for_layer("model.layers.3.mlp.experts").scheme == "mxfp4"
    assert config.for_layer("model.layers.3.self_attn.q_proj") is None


@pytest.mark.parametrize(
    ("packing", "packer"),
    [("auto_round:auto_awq", packers.awq), ("auto_round:auto_gptq", packers.gptq), (None, packers.gptq)],
)
def test_auto_rounds_packings_are_read(tmp_path, packing, packer):
    parts, weight = packer(128, 320, group_size=64)
    parts["scales"] = -parts["scales"]
    settings = settings_in(tmp_path, AUTO_ROUND | {"packing_format": packing})
    assert torch.equal(read(settings, parts).dequantize(), -weight)


def test_auto_round_takes_a_layers_path_before_the_first_expression(tmp_path):
    up, expert = DOWN.replace("down", "up"), "model.layers.1.mlp.experts.12.up_proj"
    extra = {r"0\.mlp": {"group_size": 32}, ".*0.*": {"group_size": 16}, ".*o_proj.*": {"bits": 16}}
    extra |= {DOWN: {"bits": 8, "super_bits": None}, "lm_head": {"bits": 8}, expert: {"bits": 8}}
    settings = settings_in(tmp_path, AUTO_ROUND | {"extra_config": extra})
    config = QuantizationConfig.from_checkpoint(settings)
    for name, bits, size in [(DOWN, 8, 64), (up, 4, 32), ("lm_head", 8, 64), (expert, 8, 64), ("other", 4, 64)]:
        parts, weight = packers.gptq(128, 320, size, bits=bits, with_g_idx=False)
        assert torch.equal(read(settings, parts, name=name).dequantize(), weight)
        assert (config.for_layer(name).scheme, config.for_layer(name).group_size) == (f"w{bits}a16", size)
    assert config.for_layer("model.layers.0.self_attn.o_proj") is None


def test_modelopt_may_give_each_layer_its_own_algorithm(tmp_path):
    layers = {DOWN: {"quant_algo": "FP8"}, "model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = settings_in(tmp_path, MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    for name, format in {DOWN: "modelopt-static", "model.layers.1.mlp.experts.0.w1": "modelopt-nvfp4"}.items():
        parts, weight = FORMATS[format][1](128, 320)
        assert torch.equal(read(settings, parts, name=name).dequantize(), weight)
        assert QuantizationConfig.from_checkpoint(settings).for_layer(name).scheme == FORMATS[format][0]
    with pytest.raises(ValueError, match="no quant_algo for it"):
        read(settings, parts, name="lm_head")


def test_an_outlier_scale_is_accepted(tmp_path):
    parts, _ = packers.eight_bit(128, 320)
    parts["weight_scale"][0] = 32
    assert read(settings_in(tmp_path, FORMATS["ct-fp8"][2]), parts).dequantize().max() > 2048


def test_inverse_scales_that_the_settings_do_not_declare_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"weights of up to .* not multiplied by it"):
        read(settings_in(tmp_path, NATIVE_FP8), packers.inverse_fp8(128, 320, "block")[0])


@pytest.mark.parametrize(
    ("keys", "packer"),
    [
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, packers.inverse_fp8),
        ({"quant_method": "fp8", "weight_scale_method": "row"}, packers.inverse_fp8),
        (GPTQMODEL_FP8 | {"weight_scale_semantics": "multiplier"}, packers.eight_bit),
        (
            GPTQMODEL_FP8 | {"dynamic": {"+:.*down": {"weight_scale_method": "tensor"}}},
            FORMATS["fp8-inverse-tensor"][1],
        ),
        (AWQ | {"group_size": 32, "dynamic": {"+:.*down": {"group_size": 64}}}, packers.awq),
        (
            AWQ | {"group_size": 32, "zero_point": False, "extra_config": {DOWN: {"group_size": 64, "sym": False}}},
            packers.awq,
        ),
    ],
)
def test_a_librarys_defaults_and_per_layer_settings_apply(tmp_path, keys, packer):
    parts, weight = packer(128, 320)
    assert torch.equal(read(settings_in(tmp_path, keys), parts).dequantize(), weight)


@pytest.mark.parametrize("change", [{"adapter": {"rank": 8}}, {"act_bits": 8}, {"pack_dtype": "int16"}])
def test_an_unsupported_per_layer_setting_is_refused(tmp_path, change):
    for rule in ({"dynamic": {".*down": change}}, {"extra_config": {DOWN: change}}):
        with pytest.raises(NotImplementedError, match=next(iter(change))):
            read(settings_in(tmp_path, AWQ | rule), packers.awq(128, 320)[0])


def test_modelopts_settings_are_read_from_their_own_file(tmp_path):
    model, tensors = packers.packed(FORMATS["modelopt-static"][1])
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    packers.write(tmp_path, model, tensors, None)
    keys = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "vision*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": keys}))
    layer = hf.load(tmp_path, device="cpu").get_submodule(DOWN)
    assert torch.equal(layer.dequantize(), model.get_submodule(DOWN).weight)
    assert torch.equal(layer.input_scale, packers.INPUT_SCALE)
    assert QuantizationConfig.load(tmp_path) == QuantizationConfig("fp8", kv_cache="fp8", ignore=["lm_head", "vision*"])


def test_modelopts_settings_may_quantize_only_the_kv_cache(tmp_path):
    own_file = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    settings = settings_in(tmp_path, None, hf_quant_config=own_file)
    assert (settings.quantizes_weights, settings.kv_cache) == (False, "fp8")


def test_two_files_must_agree_on_what_no_tensor_shows(tmp_path):
    with pytest.raises(ValueError, match="disagree on quant_algo: fp8 and nvfp4"):
        settings_in(tmp_path, MODELOPT, hf_quant_config={"quantization": {"quant_algo": "NVFP4"}})
    with pytest.raises(ValueError, match="disagree on weight_scale_semantics"):
        settings_in(tmp_path, GPTQMODEL_FP8, quantize_config={"weight_scale_semantics": "multiplier"})
