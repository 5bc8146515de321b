"""`quantize_` on mixtures of experts."""

import importlib
import inspect
import re
import warnings
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from support import relative_error
from tiny_mixtures import IDS, experts_of, mixture, with_weights_of
from torch import nn

from infiniops import QuantizationConfig, quantize_, quantize_weight
from infiniops.config import SCHEMES
from infiniops.nn import Experts, QuantizedLinear


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_hold_what_quantize_weight_gives(scheme):
    model = mixture(moe_intermediate_size=128, num_hidden_layers=1)
    [floats], [experts] = experts_of(model), experts_of(quantize_(deepcopy(model), scheme))
    assert experts.scheme == scheme
    for actual, weight in zip(experts.dequantize(), (floats.gate_up_proj, floats.down_proj), strict=True):
        assert torch.equal(actual, quantize_weight(weight, scheme).dequantize())


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_a_quantized_mixture_computes_the_dequantized_one(model_type):
    model = mixture(model_type)
    quantized = quantize_(deepcopy(model), QuantizationConfig(group_size=32))
    assert {type(each) for each in experts_of(quantized)} == {Experts}
    assert relative_error(quantized(IDS).logits, with_weights_of(model, quantized)(IDS).logits) < 1e-4


def test_no_block_scale_spans_gate_and_up():
    [floats] = experts_of(model := mixture("gpt_oss", num_hidden_layers=1))
    [experts] = experts_of(quantize_(model, "fp8_block"))
    gate_up, down = experts.dequantize()
    assert (experts.intermediate_size, experts.padding) == (96, 32)
    assert torch.equal(gate_up[:, 96:], quantize_weight(floats.gate_up_proj.mT[:, 1::2], "fp8_block").dequantize())
    assert torch.equal(down, quantize_weight(floats.down_proj.mT, "fp8_block").dequantize())
    routed = torch.randn(8, 64), torch.randint(4, (8, 2)), torch.rand(8, 2)
    assert relative_error(experts(*routed), floats(*routed)) < 0.1


def test_patterns_apply_to_experts_and_routers_stay_float():
    config = QuantizationConfig(ignore=["layers.0.mlp.experts.*"], overrides={"layers.1.mlp": "fp8"})
    first, second = (layer.mlp for layer in quantize_(mixture("qwen2_moe"), config).model.layers)
    assert not isinstance(first.experts, Experts)
    assert second.experts.scheme == second.shared_expert.up_proj.scheme == "fp8"
    assert type(second.shared_expert_gate) is nn.Linear
    named = quantize_(mixture("qwen2_moe"), QuantizationConfig(overrides={"shared_expert_gate": "w8a8"}))
    assert named.model.layers[0].mlp.shared_expert_gate.scheme == "w8a8"


def test_the_state_of_a_float_mixture_is_refused_and_changes_nothing():
    model = quantize_(mixture(), "w4a16")
    with pytest.raises(RuntimeError, match=r'ignore=\["lm_head", "experts"\]'):
        model.load_state_dict(mixture().state_dict(), strict=False)
    assert {type(each) for each in experts_of(model)} == {Experts}


def test_layers_whose_weight_the_model_reads_stay_float():
    model = mixture("jamba", attn_layer_period=2, attn_layer_offset=1)
    quantized = quantize_(deepcopy(model), "w8a16")
    mamba = quantized.model.layers[0].mamba
    assert (type(mamba.dt_proj), type(mamba.in_proj)) == (nn.Linear, QuantizedLinear)
    assert relative_error(quantized(IDS).logits, with_weights_of(model, quantized)(IDS).logits) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("gpt_oss", {"limit": 100.0}), ("gpt_oss", {"alpha": 1.7}), ("mixtral", {"act_fn": nn.GELU()})],
)
def test_experts_with_another_function_stay_float_with_a_warning(model_type, changes):
    first, _ = experts_of(model := mixture(model_type))
    for name, value in changes.items():
        setattr(first, name, value)
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts .*stay in floating point"):
        quantize_(model, "w4a16")
    assert [type(each) for each in experts_of(model)] == [type(first), Experts]


def test_a_bad_expert_changes_nothing():
    experts_of(model := mixture())[1].down_proj[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts: down_proj must be finite"):
        quantize_(model, "w4a16")
    assert not any(isinstance(each, Experts | QuantizedLinear) for each in model.modules())


def decorated_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text(), re.MULTILINE):
            yield getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)


def tiny_sizes(setting):
    sizes = {"hidden_size": 32, "(intermediate|ffn_hidden)_size": 48, "(num|routed|local)_experts$": 4}
    return [size for words, size in sizes.items() if re.search(words, setting)]


def tiny_experts(kind):
    """Build the class from whichever of its family's configs has the settings that it reads."""
    configs = importlib.import_module(kind.__module__.replace(".modeling_", ".configuration_"))
    more = {"layer_idx": 0, "intermediate_size": 48}
    more = {name: value for name, value in more.items() if name in inspect.signature(kind.__init__).parameters}
    for config_class in filter(inspect.isclass, vars(configs).values()):
        if config_class.__module__ == configs.__name__ and issubclass(config_class, transformers.PreTrainedConfig):
            try:
                config = config_class()
                vars(config).update({name: size for name in vars(config) for size in tiny_sizes(name)})
                config.allow_global_per_layer_attribute_access = True
                config._experts_implementation = "eager"
                return kind(config, **more).requires_grad_(False)
            except (AttributeError, TypeError, ValueError):
                continue
    raise AssertionError(f"no config builds {kind.__name__}")


@pytest.mark.integration
def test_every_family_is_computed_exactly_or_stays_float():
    quantized = []
    for kind in decorated_classes():
        floats = tiny_experts(kind)
        for parameter in floats.parameters():  # fp8a16 holds these exactly.
            parameter.copy_(torch.randint(-1, 2, parameter.shape) * 0.4375)
        block = nn.ModuleDict({"experts": floats, "other": nn.Linear(16, 16)})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            quantize_(block, "fp8a16")
        assert (block.experts is floats) == any("stay in floating point" in str(each.message) for each in caught)
        if block.experts is not floats:
            quantized.append(kind.__name__)
            routed = torch.randn(16, 32) * torch.logspace(-1, 2, 16)[:, None], torch.randint(4, (16, 2))
            routed += (torch.rand(16, 2),)
            torch.testing.assert_close(
                *(each(*routed) / routed[0].square().sum(1, True) for each in (block.experts, floats)),
                msg=kind.__name__,
            )
    families = ["Mixtral", "Qwen2Moe", "Qwen3Moe", "Qwen3_5Moe", "GptOss", "DeepseekV3", "Glm4Moe", "Gemma4Text"]
    assert {f"{family}Experts" for family in families} <= {*quantized}
