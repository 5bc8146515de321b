"""Linear layers that become one GEMM, and stay the layers that they were."""

import gc
import io
import pickle
import subprocess
import sys
import weakref
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_model
from support import DEFAULT_DISPATCH, FP8, H100, relative_error
from torch import nn

from infiniops import QuantizationConfig, W4Weight, quantize_
from infiniops.backend import Layout
from infiniops.nn import LinearFP8, LinearW4, LinearW8A8
from infiniops.nn.join import find_joined, join_linears

SCHEMES = [None, "w8a8", "fp8", "fp8_block", "w4a16", "w4a8", "w8a16", "fp8a16", "mxfp4", "nvfp4"]


def build(scheme, device="cpu", sizes=(256, 128, 40), bias=True):
    layers = nn.ModuleList(nn.Linear(200, size, bias, device) for size in sizes).requires_grad_(False)
    return layers if scheme is None else quantize_(layers, scheme)


def side_by_side(layers, x):
    return torch.cat([layer(x) for layer in layers], dim=1)


def assert_joins(layers, device="cpu"):
    x = torch.randn(3, layers[0].in_features, device=device)
    before, joined = side_by_side(layers, x), join_linears(layers)
    assert torch.equal(side_by_side(layers, x), before)
    assert relative_error(joined(x), before) < 1e-3


def places(module):
    return [tensor.data_ptr() for tensor in (*module.parameters(), *module.buffers())]


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", SCHEMES)
def test_joined_layers_share_their_memory(device, scheme):
    layers, other = build(scheme, device), build(scheme, device)
    with torch.inference_mode():
        assert_joins(layers, device)
    before, joined = places(layers), join_linears(layers)
    assert places(layers) == before
    assert sorted(places(joined)) == sorted(places(layers[0]))
    layers.load_state_dict(other.state_dict())
    x = torch.randn(3, 200, device=device)
    assert relative_error(joined(x), side_by_side(other, x)) < 1e-3


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", [None, "fp8", "w4a16"])
def test_joined_layers_are_copied_and_saved_at_their_own_size(tmp_path, device, scheme):
    def saved_bytes(state):
        torch.save(state, file := io.BytesIO())
        return file.tell()

    layers, x = build(scheme, device), torch.randn(3, 200, device=device)
    result, sizes = side_by_side(layers, x), (len(pickle.dumps(layers)), saved_bytes(layers[1].state_dict()))
    join_linears(layers)
    assert (len(pickle.dumps(layers)), saved_bytes(layers[1].state_dict())) == pytest.approx(sizes, rel=0.01)
    save_model(layers, tmp_path / "layers.safetensors")
    for twin in (deepcopy(layers), pickle.loads(pickle.dumps(layers)), layers.to("cpu").to(device)):
        assert torch.equal(side_by_side(twin, x), result)
        assert_joins(twin, device)


def test_the_joined_layer_goes_with_the_weights():
    layers = build(None)
    joined = weakref.ref(join_linears(layers))
    gc.collect()
    assert joined() is not None
    layers.half()
    assert joined() is None


def test_quantizing_joins_only_the_layers_that_it_makes():
    names = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in names})
    qkv, kept = names[:3], places(model.gate_proj) + places(model.up_proj)
    quantize_(model, QuantizationConfig("w8a8", ignore=names[3:]))
    assert find_joined([model[name] for name in qkv]) is not None
    assert places(model.gate_proj) + places(model.up_proj) == kept
    kept = places(quantize_(model, QuantizationConfig("w8a8", ignore="up_proj")).gate_proj)
    assert places(quantize_(model, "w8a8").gate_proj) == kept
    assert find_joined([model.half()[name] for name in qkv]) is None  # The biases have moved.


def test_layers_made_in_inference_mode_join():
    with torch.inference_mode():
        layers = build("w8a8")
    assert_joins(layers)


def act_order(g_idx):
    codes, scales = torch.randint(16, (64, 64)), torch.rand(64, 2)
    return LinearW4.from_weight(W4Weight.from_codes(codes, scales, group_size=32, g_idx=g_idx))


def static(kind, dtype, scale, **more):
    codes = (20 * torch.randn(8, 64)).to(dtype)
    return kind.from_codes(codes, torch.rand(1), input_scale=torch.tensor(scale), **more)


def shifted(zero_point):
    return static(LinearW8A8, torch.int8, 0.1, input_zero_point=torch.tensor(zero_point), symmetric_input=False)


def test_layers_that_take_their_input_alike_join():
    g_idx = torch.randperm(64) // 32
    assert_joins([act_order(g_idx), act_order(g_idx)])
    assert_joins([static(LinearFP8, FP8, 0.1), static(LinearFP8, FP8, 0.1)])
    assert_joins([shifted(3), shifted(3)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: [build("w8a8")[0], build("fp8")[1]],
        lambda: [build("w4a16")[0], build("w4a8")[1]],
        lambda: [build("w4a16")[0], build(QuantizationConfig("w4a16", 112))[1]],
        lambda: [build("fp8")[0], build("fp8_block")[1]],
        lambda: [build(None)[0], build(None, bias=False)[1]],
        lambda: [build(None)[0], build(None)[1].half()],
        lambda: [build(None)[0]] * 2,
        lambda: build("fp8_block", sizes=(192, 64)),
        lambda: build("w4a16", sizes=(104, 24)),
        lambda: [act_order(torch.randperm(64) // 32) for _ in range(2)],
        lambda: [static(LinearFP8, FP8, 0.1), static(LinearFP8, FP8, 0.2)],
        lambda: [shifted(3), shifted(4)],
        lambda: [nn.Sequential(layer) for layer in build(None)],
    ],
)
def test_layers_that_differ_are_left_alone(make):
    layers = nn.ModuleList(make())
    before = places(layers)
    assert join_linears(layers) is None
    assert places(layers) == before


@pytest.mark.parametrize(("sizes", "joins"), [((48, 16, 7), True), ((40, 24), False)])
def test_the_gpu_layout_joins_whole_tiles(monkeypatch, sizes, joins):
    monkeypatch.setattr("infiniops.formats.packable.describe_device", lambda device: H100)
    layers = build("w4a16", sizes=sizes)
    weight, joined = torch.cat([layer.dequantize() for layer in layers]), join_linears(layers)
    assert layers[0].layout == "mma_fragments"
    assert torch.equal(joined.dequantize(), weight) if joins else joined is None


@pytest.mark.parametrize("words", [16, 64])
def test_a_layout_in_chunks_of_columns_is_left_alone(monkeypatch, words):
    """In a weight no wider than one chunk, its rows do lie end to end."""

    def pack(weight):
        return torch.cat(weight.codes.split(words, dim=1)).view_as(weight.codes), weight.scales, weight.zeros

    monkeypatch.setattr("infiniops.formats.packable.find_layout", lambda name, device: Layout(name, pack, unpack=None))
    monkeypatch.setattr(
        "infiniops.formats.packable.choose_layout", lambda call, forced, scheme: Layout(f"chunks_{words}", None, None)
    )
    assert join_linears([LinearW4(1024, 64), LinearW4(1024, 64)]) is None


def test_joining_imports_no_compiler():
    """An operator on the meta device would import it, which adds seconds to the first `quantize_`."""
    code = """
import sys, torch, infiniops
layers = torch.nn.ModuleDict({name: torch.nn.Linear(128, 64) for name in ("gate_proj", "up_proj")})
joined = infiniops.nn.join.find_joined(list(infiniops.quantize_(layers, "w4a16").values()))
print(joined.out_features, "torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["128", "False"], done.stderr
