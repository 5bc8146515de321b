"""Mixtures of experts load from every arrangement of their tensors, and save so that they load back unchanged."""

import json
import re
from copy import deepcopy
from functools import partial

import packers
import pytest
import torch
import transformers
from expert_round_trips import EXPERTS, NAMES, SIZES, SLOW, assert_saves, load, mostly_slow, settings_in
from packers import FORMATS, GPT_OSS, GPTQ, change_tensors, write
from safetensors.torch import load_file
from support import relative_error
from tiny_mixtures import IDS, experts_of, mixture, with_weights_of
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

from infiniops import QuantizationConfig, hf, quantize_
from infiniops.cli import app
from infiniops.hf import InfiniOpsConfig
from infiniops.nn import Experts


def packed_experts(folder, packer, settings, model_type="qwen3_moe", names=NAMES):
    """Write a checkpoint in which only the experts are quantized, by `packer(n, k, expert, projection)`."""
    model = mixture(model_type, **SIZES)
    [experts] = experts_of(model)
    module = next(name for name, each in model.named_modules() if each is experts)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if not name.endswith("_proj")}
    gate_up, down = (each.mT if model_type == "llama4_text" else each for each in experts.parameters())
    for index in range(len(down)):
        for name, target in zip(names, (*gate_up[index].chunk(2), down[index]), strict=True):
            parts, weight = packer(*target.shape, index, name)
            target.copy_(weight)
            tensors |= {f"{module}.{index}.{name}.{part}": each.contiguous() for part, each in parts.items()}
    write(folder, model, tensors, settings)
    return model


def alike(packer):
    """Gate and up see the same inputs, so GPTQ gives them one act-order. Each expert has its own."""

    def pack(n, k, index, name):
        order = torch.randperm(k, generator=torch.Generator().manual_seed(index))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randperm", lambda size: order)
            return packer(n, k)

    return pack


def assert_holds(loaded, model, tolerance=1e-4):
    for experts, floats in zip(experts_of(loaded), experts_of(model), strict=True):
        assert isinstance(experts, Experts)
        torch.testing.assert_close(experts.dequantize(), (floats.gate_up_proj, floats.down_proj), rtol=1e-6, atol=0)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < tolerance


@pytest.mark.parametrize("format", mostly_slow(FORMATS, "awq", "fp8-block", "ct-fp8-static"))
def test_experts_load_from_every_format_and_save(tmp_path, format):
    """192 is no multiple of 128, so groups and blocks end short."""
    scheme, packer, settings = FORMATS[format]
    model = packed_experts(tmp_path, alike(packer), settings)
    loaded = load(tmp_path)
    assert experts_of(loaded)[0].scheme == scheme
    assert_holds(loaded, model, 1e-4 if scheme.endswith(("a16", "fp4")) else 0.1)
    assert_saves(loaded, tmp_path / "saved", portable="act-order" not in format)


@pytest.mark.parametrize("names", [("w1", "w3", "w2"), NAMES])
def test_mixtral_has_two_spellings_and_is_saved_as_published(tmp_path, names):
    model = packed_experts(tmp_path, alike(packers.awq), packers.AWQ, "mixtral", names)

    def rename(tensors):
        tensors |= {name.replace(".mlp.", ".block_sparse_moe."): tensors.pop(name) for name in list(tensors)}

    change_tensors(tmp_path, rename)
    assert_holds(loaded := load(tmp_path), model)
    assert_saves(loaded, tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert saved["model.layers.0.block_sparse_moe.experts.3.w2.weight_packed"].shape == (128, 192 // 8)


def uneven(n, k, index, name):
    return packers.gptq(n, k, group_size=32 if index == 1 else 64, bits=8 if name == "down_proj" else 4)


def unreached(n, k, index, name):
    return alike(partial(packers.gptq, group_size=64, act_order=index != 2))(n, k, index, name)


RULES = {
    r".*\.1\.down_proj": {"group_size": 32, "bits": 8},
    r".*down_proj": {"bits": 8},
    r".*\.1\.": {"group_size": 32},
}


@pytest.mark.parametrize(("packer", "more"), [(uneven, {"dynamic": RULES}), (unreached, {"desc_act": True})])
def test_experts_with_different_settings_stay_quantized(tmp_path, packer, more):
    model = packed_experts(tmp_path, packer, GPTQ | {"group_size": 64} | more)
    assert_holds(loaded := load(tmp_path), model)
    assert_saves(loaded, tmp_path / "saved", portable=packer is uneven)


def one_float(n, k, index, name):
    parts, weight = packers.gptq(n, k, 64)
    return ({"weight": weight} if index == 2 else parts), weight


@pytest.mark.parametrize(
    ("model_type", "packer", "reason"),
    [
        ("qwen3_moe", lambda n, k, *_: packers.gptq(n, k, 64, act_order=True), "different act-orders"),
        ("qwen3_moe", one_float, "only some"),
        pytest.param("llama4_text", alike(partial(packers.gptq, group_size=64)), "their function", marks=SLOW),
    ],
)
def test_experts_that_moe_cannot_hold_are_dequantized_with_a_warning(tmp_path, model_type, packer, reason):
    model = packed_experts(tmp_path, packer, GPTQ | {"group_size": 64}, model_type)
    with pytest.warns(UserWarning, match=f"dequantized.*{reason}"):
        loaded = load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("format", "spelling", "transposed"),
    [
        ("fp8-block", {"weight": "", "weight_scale_inv": "_scale_inv"}, False),
        ("fp8-block", {"weight": "", "weight_scale_inv": "_scale_inv"}, True),
        ("ct-int4", {}, False),
        pytest.param("fbgemm", {"weight": "", "weight_scale": "_scale"}, True, marks=SLOW),
        pytest.param("ct-nvfp4", {}, False, marks=SLOW),
    ],
)
def test_stacked_quantized_experts_load(tmp_path, format, spelling, transposed):
    scheme, packer, settings = FORMATS[format]
    model = mixture(**SIZES)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if not name.endswith("_proj")}
    for name, stack in experts_of(model)[0].named_parameters():
        parts, weights = zip(*(packer(*stack.shape[1:]) for _ in stack), strict=True)
        stack.copy_(torch.stack(weights))
        for part in parts[0]:
            stored = torch.stack([each[part].T if transposed else each[part] for each in parts])
            tensors[f"{EXPERTS}.{name}{spelling.get(part, f'.{part}')}"] = stored
    loaded = load(write(tmp_path, model, tensors, settings))
    assert_holds(loaded, model, 0.1 if scheme.startswith("fp8") else 1e-4)
    assert_saves(loaded, tmp_path / "saved", portable=scheme != "fp8_block")


def test_a_stack_may_have_a_scale_for_each_of_gate_and_up(tmp_path):
    _, packer, settings = FORMATS["ct-nvfp4"]
    model = packed_experts(tmp_path, alike(packer), settings)

    def stack(tensors):
        for part in ("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{EXPERTS}.{e}.{name}.{part}") for e in range(4)]) for name in NAMES
            )
            tensors[f"{EXPERTS}.gate_up_proj.{part}"] = torch.cat([gate, up], dim=1)
            tensors[f"{EXPERTS}.down_proj.{part}"] = down

    change_tensors(tmp_path, stack)
    assert_holds(load(tmp_path), model)


def test_gpt_oss_loads_from_interleaved_layers_with_biases(tmp_path):
    model = mixture("gpt_oss", num_hidden_layers=1)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if ".experts." not in name}
    for name in ("gate_up_proj", "down_proj"):
        biases = model.get_parameter(f"{EXPERTS}.{name}_bias")
        for index, matrix in enumerate(model.get_parameter(f"{EXPERTS}.{name}").mT):
            parts, weight = packers.gptq(*matrix.shape, group_size=32, act_order=True)
            matrix.copy_(weight)
            parts["bias"] = biases[index].clone()
            tensors |= {f"{EXPERTS}.{name}s.{index}.{part}": each.contiguous() for part, each in parts.items()}
    loaded = load(write(tmp_path, model, tensors, GPTQ | {"group_size": 32, "desc_act": True}))
    assert experts_of(loaded)[0].scheme == "w4a16"
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-4
    assert hf.load(tmp_path, device="cpu", dtype=torch.bfloat16)(IDS).logits.dtype == torch.bfloat16


@SLOW
def test_quantized_experts_with_no_gate_are_dequantized(tmp_path):
    model = mixture("nemotron_h", layers_block_type=["moe"], moe_shared_expert_intermediate_size=64)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if not name.endswith("_proj")}
    for name, stack in model.named_parameters():
        for index, matrix in enumerate(stack if name.endswith("_proj") else ()):
            parts, weight = FORMATS["modelopt-nvfp4"][1](*matrix.shape)
            matrix.copy_(weight)
            tensors |= {name.replace(".experts.", f".experts.{index}.") + f".{part}": parts[part] for part in parts}
    with pytest.warns(UserWarning, match="their function"):
        loaded = load(write(tmp_path, model, tensors, FORMATS["modelopt-nvfp4"][2]))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_gpt_oss_loads_and_saves_as_it_is_published(tmp_path):
    model = mixture("gpt_oss", num_hidden_layers=1)
    tensors = {name: each.clone() for name, each in model.state_dict().items() if not name.endswith("_proj")}
    for name in ("gate_up_proj", "down_proj"):
        stack = model.get_parameter(f"{EXPERTS}.{name}").mT
        parts, weight = packers.mxfp4(stack.shape[0] * stack.shape[1], stack.shape[2])
        stack.copy_(weight.view(stack.shape))
        tensors[f"{EXPERTS}.{name}_blocks"] = parts["weight_packed"].view(*stack.shape[:2], -1, 16)
        tensors[f"{EXPERTS}.{name}_scales"] = parts["weight_scale"].view(*stack.shape[:2], -1)
    loaded = load(write(tmp_path, model, tensors, GPT_OSS))
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-4
    assert_saves(loaded, tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved" / "model.safetensors"), tensors, rtol=0, atol=0)
    assert settings_in(tmp_path / "saved")["quant_method"] == "mxfp4"


@pytest.mark.parametrize("lost", ["down_proj_scales", "gate_up_proj_blocks", "down_proj_bias"])
def test_a_missing_tensor_of_gpt_oss_is_named_as_it_is_published(tmp_path, lost):
    hf.save(quantize_(mixture("gpt_oss", num_hidden_layers=1), "mxfp4"), tmp_path)
    change_tensors(tmp_path, lambda tensors: tensors.pop(f"{EXPERTS}.{lost}"))
    with pytest.raises(ValueError, match=f"{EXPERTS}.{lost} is missing"):
        load(tmp_path)


DAMAGE = {
    r"experts\.2\.up_proj is missing": lambda name: None if ".2.up_proj" in name else name,
    r"experts\.3\.gate_proj is missing": lambda name: None if ".experts.3." in name else name,
    r"holds .*experts\.4\.\w+, but the config has only 4": lambda name: name.replace(".experts.1.", ".experts.4."),
    r"experts\.1\.gate_proj\.\w+ is \[": lambda name: re.sub(
        r"\.1\.(gate|down)", lambda found: ".1.down" if found[1] == "gate" else ".1.gate", name
    ),
}


@pytest.mark.parametrize("says", DAMAGE)
@pytest.mark.parametrize("quantized", [False, True])
def test_a_missing_or_misshapen_expert_is_named(tmp_path, quantized, says):
    if quantized:
        packed_experts(tmp_path, alike(packers.awq), packers.AWQ)
    else:
        mixture(**SIZES).save_pretrained(tmp_path)

    def damage(tensors):
        tensors |= {DAMAGE[says](name): tensors.pop(name) for name in list(tensors)}
        tensors.pop(None, None)

    change_tensors(tmp_path, damage)
    with pytest.raises(ValueError, match=says):
        load(tmp_path, None if quantized else "w4a16")


FAMILIES = ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3", "glm4_moe", "granitemoe", "olmoe", "phimoe", "minimax_m2"]


@pytest.mark.parametrize("stacked", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize("model_type", mostly_slow(FAMILIES, "gpt_oss"))
def test_a_float_mixture_loads_as_quantize_makes_it(tmp_path, model_type, stacked):
    (model := mixture(model_type)).save_pretrained(tmp_path, save_original_format=not stacked)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    config = QuantizationConfig(group_size=32, overrides={"experts": "w8a16"})
    quantize_(model, config)
    options = {"quantization_config": InfiniOpsConfig(config), "dtype": torch.float32}
    for loaded in (load(tmp_path, config), transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    portable = model_type not in ("gpt_oss", "granitemoe")
    assert assert_saves(loaded, tmp_path / "saved", portable=portable).infiniops_config == config


@SLOW
@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_a_multimodal_mixture_loads_from_stacks_and_saves(tmp_path, model_type):
    """Qwen3-VL-MoE is published with transposed stacks, and Qwen3.5 with a prediction layer that no class loads."""
    text = {"vocab_size": 99, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "head_dim": 32}
    text |= SIZES | {"num_experts_per_tok": 2, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    tensors = {
        name: (each.mT if model_type == "qwen3_vl_moe" and ".experts." in name else each).contiguous()
        for name, each in model.state_dict().items()
    }
    unused = {"mtp.layers.0.mlp.experts.down_proj": torch.randn(4, 128, 192)}
    loaded = load(write(tmp_path, model, tensors | unused, None), "w4a16")
    quantize_(model.model.language_model, QuantizationConfig(ignore=[]))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_saves(loaded, tmp_path / "saved", portable=model_type != "qwen3_vl_moe")
    assert unused.keys() <= load_file(tmp_path / "saved" / "model.safetensors").keys()
    ignored = [each[3:] for each in settings_in(tmp_path / "saved")["ignore"] if each.startswith("re:")]
    assert [bool(re.match(each, "mtp.layers.0.mlp.experts.0.up_proj")) for each in ignored] == [True]


@SLOW
def test_a_device_map_counts_experts_at_their_quantized_size(tmp_path):
    """The float experts take 19 MB, and the whole quantized model under 4."""
    mixture(**SIZES, num_local_experts=64).save_pretrained(tmp_path)
    options = {"quantization_config": InfiniOpsConfig("w4a16"), "device_map": "auto", "max_memory": {"cpu": 9_000_000}}
    assert experts_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options))[0].scheme == "w4a16"


def test_float_experts_beside_quantized_layers_stay_as_they_were_saved(tmp_path):
    """Version 0.1.0 wrote such folders, with a config that does not mention the experts."""
    model = quantize_(mixture("qwen2_moe"), QuantizationConfig(group_size=32, ignore=["lm_head", "experts"]))
    hf.save(model, tmp_path, portable=False)
    keys = json.loads((tmp_path / "config.json").read_text())
    settings = keys["quantization_config"]
    settings["ignore"], settings["infiniops_config"]["ignore"] = ["lm_head"], ["lm_head"]
    (tmp_path / "config.json").write_text(json.dumps(keys))
    for config in (None, QuantizationConfig(group_size=32)):
        torch.testing.assert_close(load(tmp_path, config).state_dict(), model.state_dict(), rtol=0, atol=0)


class LargestFloat(TorchFunctionMode):
    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not result.is_meta:
            self.size = max(self.size, result.untyped_storage().nbytes() // 4)
        return result


@pytest.mark.parametrize("stacked", [False, True])
def test_the_host_holds_one_expert_in_floating_point(tmp_path, stacked):
    mixture(**SIZES, num_local_experts=16).bfloat16().save_pretrained(tmp_path, save_original_format=not stacked)
    with LargestFloat() as largest:
        load(tmp_path, "w4a16")
    assert 0 < largest.size <= 2 * 192 * 128


@SLOW
def test_the_command_line_quantizes_a_mixture(tmp_path):
    (model := mixture()).save_pretrained(tmp_path)
    command = ["quantize", str(tmp_path), "--config", "w4a16", "--output", str(tmp_path / "saved"), "--device", "cpu"]
    assert not CliRunner().invoke(app, command).exit_code
    loaded = load(tmp_path / "saved")
    expected = with_weights_of(model, quantize_(deepcopy(model), "w4a16"))
    assert torch.equal(hf.generate(loaded, IDS, 4), expected.generate(IDS, max_new_tokens=4, do_sample=False))
