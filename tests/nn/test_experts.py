import copy
import pickle
from dataclasses import replace

import pytest
import torch
from support import DEFAULT_DISPATCH

from infiniops import QuantizationConfig, moe, quantize_weight, route
from infiniops.formats.schemes import FORMATS
from infiniops.nn import Experts

E, H, INNER = 3, 64, 32


def floats(device="cpu"):
    return torch.randn(E, 2 * INNER, H, device=device) / 8, torch.randn(E, H, INNER, device=device) / 8


def biases(device="cpu"):
    return {"gate_up_bias": torch.randn(E, 2 * INNER, device=device), "down_bias": torch.randn(E, H, device=device)}


def routed(device="cpu"):
    return torch.randn(4, H, device=device), torch.randint(E, (4, 2), device=device), torch.rand(4, 2, device=device)


@pytest.mark.parametrize("scheme", FORMATS)
def test_it_is_moe_and_survives_every_round_trip(scheme):
    weights, options, (x, ids, shares) = floats(), biases() | {"gating": "gpt_oss"}, routed()
    layer, stacks = Experts.from_float(*weights, scheme, **options), [quantize_weight(each, scheme) for each in weights]
    assert (layer.scheme, layer.num_experts, layer.hidden_size, layer.intermediate_size) == (scheme, E, H, INNER)
    assert all(torch.equal(got, each.dequantize()) for got, each in zip(layer.dequantize(), stacks, strict=True))
    assert torch.equal(
        layer.state_dict()[f"down.weight_{stacks[1].tensor_fields[0]}"].view(torch.uint8),
        next(iter(stacks[1].tensors.values())).view(torch.uint8),
    )
    filled, assigned = (Experts(E, H, INNER, scheme, bias=True, gating="gpt_oss", device=on) for on in ("cpu", "meta"))
    assert not filled(x, ids, shares).any()
    filled.load_state_dict(layer.state_dict())
    assigned.load_state_dict(layer.state_dict(), assign=True)
    copies = [
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer).double(),
        Experts.from_weights(*stacks, **options),
    ]
    for each in (layer, filled, assigned, *copies):
        assert each.down.quantized_weight.layout == stacks[1].prepack().layout
        assert torch.equal(each(x, ids, shares), moe(x, *stacks, ids, shares, **options))


@DEFAULT_DISPATCH
def test_a_move_repacks_and_a_cast_touches_only_the_biases(device):
    layer = Experts.from_float(*floats(), "w4a16", **biases())
    before = layer.dequantize()
    layer.to(device, torch.bfloat16)
    assert all(torch.equal(after.cpu(), each) for after, each in zip(layer.dequantize(), before, strict=True))
    assert layer.down.bias.dtype == torch.bfloat16 and not layer.down.bias.requires_grad
    assert layer.down.quantized_weight.prepack().layout == layer.down.layout == layer.gate_up.layout


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_it_owns_its_tensors(scheme):
    stacks, given = [quantize_weight(each, scheme) for each in floats()], biases()
    layer = Experts.from_weights(*stacks, **given)
    theirs = {tensor.data_ptr() for tensor in (*given.values(), *(t for each in stacks for t in each.tensors.values()))}
    assert theirs.isdisjoint(tensor.data_ptr() for tensor in (*layer.buffers(), *layer.parameters()))


def with_order(layer):
    order = torch.stack([torch.randperm(H) for _ in range(E)]).int()
    return Experts.from_weights(replace(layer.gate_up.quantized_weight, order=order), layer.down.quantized_weight)


def test_a_state_that_would_compute_something_else_is_refused():
    layer = Experts.from_float(*floats(), QuantizationConfig("w4a16", 48))
    ordered, repeated = with_order(layer), with_order(layer).state_dict()
    ordered.load_state_dict(repeated)
    repeated["gate_up.weight_order"] = torch.zeros(E, H, dtype=torch.int32)
    for target, state, message in [
        (Experts(E, H, INNER, QuantizationConfig("w4a16", 32)), layer.state_dict(), "group_size=48, and this one has"),
        (Experts(E, H, INNER, QuantizationConfig("w4a16", 48), gating="gpt_oss"), layer.state_dict(), "gating='silu'"),
        (layer, Experts(E, H, INNER, QuantizationConfig("w4a8", 48)).state_dict(), 'activation="int8", and this'),
        (layer, ordered.state_dict(), "gate_up.weight_order"),
        (ordered, layer.state_dict(), "gate_up.weight_order"),
        (ordered, repeated, "weight_order must hold each of the 64 inputs once"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(state, strict=False)


def test_wrong_arguments_are_named():
    gate_up, down = floats()
    with pytest.raises(ValueError, match=r"Experts.from_float: down must be of shape \[3, 64, 32\]"):
        Experts.from_float(gate_up, down.mT)
    with pytest.raises(ValueError, match=r"Experts.from_float: down_bias must be of shape \[3, 64\]"):
        Experts.from_float(gate_up, down, down_bias=torch.zeros(H))
    with pytest.raises(TypeError, match=r"Experts.from_weights: gate_up must be a QuantizedWeight"):
        Experts.from_weights(gate_up, down)
    with pytest.raises(ValueError, match="Experts: gating must be"):
        Experts(E, H, INNER, gating="relu")


@DEFAULT_DISPATCH
def test_it_compiles_whole_with_its_router(device):
    layer = Experts.from_float(*floats(), "nvfp4", **biases(), device=device)

    def block(x):
        return layer(x, *route(x[:, :E], 2))

    x = torch.randn(4, H, device=device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
