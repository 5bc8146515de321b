"""A layer means the same after its state is loaded or it goes to another process, or loading raises."""

import multiprocessing

import pytest
import torch
from safetensors.torch import load, save
from support import COMPILED_TARGETS, DEFAULT_DISPATCH, on
from torch import nn

import infiniops
from infiniops import W4Weight
from infiniops.nn import GroupedLinear, LinearFP8, LinearW4, LinearW8A8, PagedKVCache, join_projections_


def built(kind, in_features=64, **options):
    return nn.Sequential(kind(in_features, 8, **options))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("kind", "saved", "other", "says"),
    [
        (LinearFP8, {"input_limit": 1200}, {}, "input_limit=1200.0, and this one has input_limit=None"),
        (LinearFP8, {}, {"input_limit": 1200}, "input_limit=None, and this one has input_limit=1200"),
        (LinearFP8, {"input_limit": 0.1}, {"input_limit": 0.11}, "input_limit=0.1"),
        (LinearW8A8, {"symmetric_input": False}, {}, "symmetric_input=False, and"),
        (LinearW8A8, {}, {"symmetric_input": False}, "symmetric_input=True, and"),
        (LinearW4, {"in_features": 60}, {}, "in_features=60, and this one has in_features=64"),
        (LinearW4, {}, {"in_features": 57}, "in_features=64, and this one has in_features=57"),
        (LinearW4, {"activation": "int8"}, {}, 'activation="int8", and this one has activation=None'),
    ],
)
def test_a_state_loads_only_into_a_layer_with_its_settings(kind, saved, other, says, assign):
    source, twin, layer = built(kind, **saved), built(kind, **saved), built(kind, **other)
    state, before = load(save(source.state_dict())), layer[0].dequantize()
    with pytest.raises(RuntimeError, match=rf"0\.setting_\w+: the state is of a layer with {says}"):
        layer.load_state_dict(state, strict=False, assign=assign)
    assert torch.equal(layer[0].dequantize(), before)
    twin.load_state_dict(state, assign=assign)
    x = 5000 * torch.randn(3, source[0].in_features)
    assert torch.equal(twin(x), source(x))


def test_a_w4a16_state_serves_both_4_bit_schemes():
    source, layer, x = LinearW4(64, 8), LinearW4(64, 8, activation="int8"), torch.randn(3, 64)
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), infiniops.linear_w4(x, source.quantized_weight, source.bias, activation="int8"))


def test_a_limit_survives_a_cast_of_the_state_and_must_be_a_number():
    layer = LinearFP8(64, 8, input_limit=1201.3)
    state = layer.state_dict()
    layer.load_state_dict(state | {"setting_input_limit": state["setting_input_limit"].bfloat16()})
    with pytest.raises(RuntimeError, match="setting_input_limit must be a tensor of one number"):
        layer.load_state_dict(state | {"setting_input_limit": 1201.3})


@pytest.mark.parametrize("kind", [LinearW8A8, LinearFP8])
def test_a_state_serves_a_functional_call(kind):
    source, x = kind(64, 8), torch.randn(3, 64)
    assert torch.equal(torch.func.functional_call(kind(64, 8), source.state_dict(), x), source(x))


@on(COMPILED_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LinearW8A8, {"static_input": True, "symmetric_input": False}),
        (LinearW8A8, {"static_input": True}),
        (LinearW8A8, {"symmetric_input": False}),
        (LinearFP8, {"static_input": True, "input_limit": 2.0}),
    ],
)
def test_nan_fills_its_row_and_no_other(device, dtype, kind, options):
    layer, x = kind(64, 8, device=device, dtype=dtype, **options), torch.randn(4, 64, device=device, dtype=dtype)
    clean = layer(x)
    x[1], x[3, 5] = torch.nan, torch.nan
    result = layer(x)
    assert result[1::2].isnan().all()
    assert torch.equal(result[::2], clean[::2])


class OwnLinear(LinearW4):
    pass


def results(layers, weight, experts, cache, x):
    outputs = [layer(x) for layer in layers.values()]
    outputs += [infiniops.linear_w4(x, weight), experts(x, torch.tensor([1, 2], device=x.device)), cache.keys.float()]
    return [each.tolist() for each in outputs]


def send_results(connection, *arguments):
    connection.send(results(*arguments))


@DEFAULT_DISPATCH
def test_modules_and_weights_go_to_a_spawned_process(device):
    layers = nn.ModuleDict({name: LinearW4(128, 64) for name in ("q_proj", "k_proj", "v_proj")})
    layers.update({"gate_proj": LinearFP8(128, 64), "up_proj": LinearFP8(128, 64), "w8a8": LinearW8A8(128, 64)})
    layers.update({"ordered": LinearW4(128, 8, act_order=True, activation="int8"), "subclass": OwnLinear(128, 8)})
    join_projections_(layers.to(device))
    weight = W4Weight.quantize(torch.randn(8, 128, device=device)).prepack()
    experts = GroupedLinear.from_float(torch.randn(2, 8, 128, device=device))
    cache, x = PagedKVCache(1, 4, 1, 16, kv_cache="fp8", device=device), torch.randn(3, 128, device=device)
    arguments, context = (layers, weight, experts, cache, x), multiprocessing.get_context("spawn")
    expected, (receiver, sender) = results(*arguments), context.Pipe(duplex=False)
    process = context.Process(target=send_results, args=(sender, *arguments))
    process.start()
    sender.close()
    assert receiver.recv() == expected
    process.join()
    assert results(*arguments) == expected
