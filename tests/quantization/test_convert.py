import pytest
import torch
from support import FP8
from torch import nn

import infiniops
from infiniops import QuantizationConfig
from infiniops.nn import LinearW4, LinearW8A8


def small_model():
    block = nn.ModuleDict({"up": nn.Linear(64, 96), "down": nn.Linear(96, 64, bias=False)})
    return nn.ModuleDict({"block": block, "lm_head": nn.Linear(64, 10)})


def test_quantize_follows_ignore_and_overrides():
    model = small_model()
    assert infiniops.quantize_(model, QuantizationConfig(group_size=32, overrides={"down": "w8a8"})) is model
    assert [type(layer) for layer in (*model.block.values(), model.lm_head)] == [LinearW4, LinearW8A8, nn.Linear]
    assert model.block.up.group_size == 32


def test_quantize_keeps_a_shared_layer_shared():
    shared = nn.Linear(8, 8)
    model = infiniops.quantize_(nn.Sequential(shared, shared), "w8a8")
    assert isinstance(model[0], LinearW8A8)
    assert model[0] is model[1]


@pytest.mark.parametrize(
    ("config", "error", "says"),
    [
        (QuantizationConfig(overrides={"dwon": "w8a8"}), ValueError, "'dwon' matches no nn.Linear"),
        (QuantizationConfig(overrides={"lm_head": "w8a8"}), ValueError, "outside ignore"),
        (QuantizationConfig(ignore=()), ValueError, "lm_head: weight must be finite"),
    ],
)
def test_a_config_that_does_not_fit_leaves_the_model_as_it_was(config, error, says):
    model = small_model()
    model.lm_head.weight.data[0, 0] = torch.inf
    before = list(model.modules())
    with pytest.raises(error, match=says):
        infiniops.quantize_(model, config)
    assert list(model.modules()) == before


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("dtype", [FP8, torch.complex64])
def test_a_weight_that_is_not_plain_floats_leaves_the_model_as_it_was(scheme, dtype):
    model = small_model()
    model.block.down.weight.data = model.block.down.weight.data.to(dtype)
    with pytest.raises(TypeError, match=rf"block\.down: weight must be torch.float16.*got {dtype}"):
        infiniops.quantize_(model, scheme)
    assert type(model.block.up) is nn.Linear


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: infiniops.quantize_("org/model", "fp8"), TypeError, "model must be a torch.nn.Module, got str"),
        (lambda: infiniops.quantize_(small_model(), "fp8", device="cuda:99"), ValueError, "a GPU that is not there"),
    ],
)
def test_a_wrong_argument_is_named(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_quantize_loses_no_hook():
    model = small_model()
    model.block.down.register_forward_hook(print)
    with pytest.raises(ValueError, match=r"block\.down has hooks"):
        infiniops.quantize_(model, "w8a8")


@pytest.mark.filterwarnings("error")
def test_quantizing_again_warns_only_if_it_asks_for_another_scheme():
    model = infiniops.quantize_(infiniops.quantize_(small_model(), "w8a8"), "w8a8")
    with pytest.warns(UserWarning, match=r"block\.up stays w8a8.*for nvfp4, start from floats"):
        infiniops.quantize_(model, "nvfp4")


def test_quantize_warns_of_a_pattern_that_matches_nothing():
    with pytest.warns(UserWarning, match="'lmhead' matches no module"):
        infiniops.quantize_(small_model(), QuantizationConfig(ignore="lmhead"))
