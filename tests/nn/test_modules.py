import copy
import pickle

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8, relative_error
from torch import nn

import infiniops
from infiniops.nn import DecodeAttention, Experts, GroupedLinear, LinearFP8, LinearW4, LinearW8A8, QuantizedLinear

LAYERS = pytest.mark.parametrize("kind", [LinearW8A8, LinearFP8, LinearW4])


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("kind", "scheme", "rounding", "activation_rounding"),
    [
        (LinearW8A8, None, 0.005, 0.01),
        (LinearW4, None, 0.08, 0.01),
        (LinearW4, "w4a8", 0.08, 0.01),
        (LinearFP8, None, 0.03, 0.035),
        (LinearFP8, "fp8_block", 0.03, 0.035),
    ],
)
def test_from_float_keeps_the_layers_function(device, kind, scheme, rounding, activation_rounding):
    linear, x = nn.Linear(200, 50, device=device), torch.randn(2, 3, 200, device=device)
    layer = kind.from_float(linear, scheme)
    assert relative_error(layer.dequantize(), linear.weight.detach()) < rounding
    assert relative_error(layer(x), x @ layer.dequantize().T + layer.bias) < activation_rounding


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "fp8_block"])
def test_each_expert_is_the_linear_layer_of_its_scheme(device, scheme):
    linears = [nn.Linear(300, 140, bias=False, device=device) for _ in range(3)]
    saved = GroupedLinear.from_float(torch.stack([linear.weight for linear in linears]), scheme)
    experts = GroupedLinear(3, 300, 140, scheme).to(device, torch.half)
    layers = infiniops.quantize_(nn.Sequential(*linears), scheme)
    experts.load_state_dict(saved.state_dict())
    assert torch.equal(experts.dequantize(), torch.stack([layer.dequantize() for layer in layers]))
    x, sizes = torch.randn(7, 300, device=device), torch.tensor([7, 0, 0], device=device)
    graph = infiniops.capture(experts, x, sizes)
    expected = torch.cat([layers[0](x[:2]), layers[2](x[2:6]), x.new_zeros(1, 140)])
    assert relative_error(graph(x, sizes.new_tensor([2, 0, 4])), expected) < 0.002


def test_stored_format():
    """What a release has saved must keep loading: these names, dtypes and bit orders are fixed."""
    w4, w8 = LinearW4(8, 1, group_size=16), LinearW8A8(2, 1, bias=False)
    w4.load_state_dict(
        {
            "weight_codes": torch.tensor([[0x76543210]], dtype=torch.int32),
            "weight_scales": torch.tensor([[0.5]]),
            "weight_zeros": torch.tensor([[2]], dtype=torch.uint8),
            "group_size": torch.tensor(16),
            "bias": torch.zeros(1),
        }
    )
    w8.load_state_dict({"weight_packed": torch.tensor([[-128, 3]]).char(), "weight_scale": torch.tensor([2.0])})
    assert w4.dequantize().tolist() == [[-1, -0.5, 0, 0.5, 1, 1.5, 2, 2.5]]
    assert w8.dequantize().tolist() == [[-256, 6]]
    fp8 = LinearFP8(129, 1, bias=False, block_scales=True)
    fp8.load_state_dict({"weight_packed": torch.ones(1, 129).to(FP8), "weight_scale": torch.tensor([[2.0, 3.0]])})
    assert fp8.dequantize().tolist() == [[2] * 128 + [3]]


@DEFAULT_DISPATCH
@LAYERS
@pytest.mark.parametrize(("into", "assign"), [("cpu", False), ("meta", True)])
def test_a_state_dict_loads_on_any_device(device, kind, into, assign):
    saved, loaded = kind(200, 50, device=device), kind(200, 50, device=into)
    loaded.load_state_dict({name: tensor.cpu() for name, tensor in saved.state_dict().items()}, assign=assign)
    assert torch.equal(loaded.dequantize(), saved.dequantize().cpu())
    assert getattr(loaded, "layout", "cpu_panels") == "cpu_panels"


@DEFAULT_DISPATCH
@LAYERS
def test_a_captured_graph_sees_a_loaded_state_dict(device, kind):
    layer, other, x = kind(200, 50, device=device), kind(200, 50, device=device), torch.randn(2, 200, device=device)
    graph, places = infiniops.capture(layer, x), [tensor.data_ptr() for tensor in layer.buffers()]
    layer.load_state_dict(other.state_dict())
    assert places == [tensor.data_ptr() for tensor in layer.buffers()]
    assert torch.equal(graph(x), other(x))


def test_another_group_size_needs_assign():
    saved, layer = LinearW4(160, 8, group_size=96), LinearW4(160, 8)  # Both have two groups.
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="group_size must be the layer's 128, got 96"):
        layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer.dequantize(), before)
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(layer.dequantize(), saved.dequantize())


@pytest.mark.parametrize("kind", [QuantizedLinear, Experts])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8", "w8a16"])
def test_group_sizes_that_span_a_row_are_interchangeable(kind, scheme):
    """`hf.save` writes them as -1, and the loaded model must take the original's state."""

    def build(group_size):
        floats = [torch.randn(2, 192, 96), torch.randn(2, 96, 96)] if kind is Experts else [nn.Linear(96, 8)]
        return kind.from_float(*floats, infiniops.QuantizationConfig(scheme, group_size))

    def weights(layer):
        return [each.dequantize() for each in ([layer.gate_up, layer.down] if kind is Experts else [layer])]

    for source, layer in [map(build, sizes) for sizes in [(128, -1), (-1, 128), (96, 256)]]:
        layer.load_state_dict(source.state_dict())
        torch.testing.assert_close(weights(layer), weights(source), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="group_size"):  # Both have two groups.
        build(64).load_state_dict(build(48).state_dict())


@pytest.mark.parametrize("group_size", [128, torch.tensor([128, 128]), torch.tensor(24)])
def test_a_wrong_stored_group_size_is_named(group_size):
    with pytest.raises(RuntimeError, match=r"group_size must be a (tensor of one integer|multiple of 16)"):
        LinearW4(64, 8).load_state_dict(LinearW4(64, 8).state_dict() | {"group_size": group_size}, assign=True)


@LAYERS
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_that_does_not_fit_changes_nothing(kind, assign):
    layer = kind(64, 8)
    before, floats = layer.dequantize(), {name: tensor.float() for name, tensor in kind(64, 8).state_dict().items()}
    for state, says in (
        (floats, "must be torch.(int|float8)|must be a tensor of one integer"),
        (kind(32, 8).state_dict(), "must be of shape"),
        (kind(64, 8).state_dict() | {"bias": torch.ones(3)}, r"bias must be of shape \[8\]"),
    ):
        with pytest.raises(RuntimeError, match=says):
            layer.load_state_dict(state, assign=assign)
        assert torch.equal(layer.dequantize(), before)


@DEFAULT_DISPATCH
@LAYERS
def test_moves_casts_and_copies_keep_the_weight(device, kind):
    layer = kind(200, 50)
    weight = layer.dequantize()
    layer.to(device, torch.bfloat16)
    assert layer.bias.dtype == torch.bfloat16
    assert getattr(layer, "layout", None) != "plain"
    for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu().half()):
        assert torch.equal(other.dequantize().cpu(), weight)


@LAYERS
def test_the_meta_device(kind):
    with torch.device("meta"):
        layer = kind(200, 50)
        assert layer(torch.empty(3, 200)).shape == (3, 50)
    source = kind(200, 50)
    layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(layer.dequantize(), source.dequantize())


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: LinearW4.from_float(nn.Linear(8, 8), device="gpu"), ValueError, "unknown device 'gpu'"),
        (lambda: GroupedLinear(1, 8, 4)(torch.ones(2, 5), torch.tensor([2])), ValueError, r"input .* \[M, 8\]"),
        (lambda: DecodeAttention(torch.ones(1, 8, 2, 16)), TypeError, "cache must be a PagedKVCache, got Tensor"),
        (lambda: LinearW4(8, 8).quantized_weight.dequantize(torch.int8), TypeError, "dtype must be torch.float16"),
    ],
)
def test_a_wrong_argument_is_named(call, error, says):
    with pytest.raises(error, match=says):
        call()


@LAYERS
def test_a_state_dict_owns_its_memory_as_safetensors_requires(kind):
    assert all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor in kind(128, 3).state_dict().values())


@DEFAULT_DISPATCH
@pytest.mark.parametrize(
    ("scheme", "kind"),
    [("w8a8", LinearW8A8), ("fp8", LinearFP8), ("fp8_block", LinearFP8), ("w4a16", LinearW4), ("w4a8", LinearW4)],
)
def test_any_weight_makes_its_own_kind_of_layer(device, scheme, kind):
    linear, x = nn.Linear(200, 130, device=device), torch.randn(3, 200, device=device)
    weight, rounded = infiniops.quantize_weight(linear.weight, scheme), kind.from_float(linear, scheme)
    for layer in (QuantizedLinear.from_weight(weight, linear.bias), kind.from_weight(weight, linear.bias)):
        assert (type(layer), layer.scheme, layer.quantized_weight.scheme) == (kind, scheme, scheme)
        assert (repr(layer), list(layer.state_dict())) == (repr(rounded), list(rounded.state_dict()))
        assert torch.equal(layer(x), rounded(x))
        assert torch.equal(layer(x), infiniops.linear(x, layer.quantized_weight, layer.bias))
        given = {tensor.data_ptr() for tensor in (*weight.tensors.values(), linear.bias)}
        assert not given & {tensor.data_ptr() for tensor in (*layer.buffers(), layer.bias)}


@pytest.mark.parametrize("scheme", ["w4a16", "w4a8"])
@pytest.mark.parametrize(("activation", "result"), [(None, "w4a16"), ("int8", "w4a8")])
def test_an_activation_that_is_given_overrides_the_weights_scheme(scheme, activation, result):
    layer = LinearW4.from_weight(infiniops.quantize_weight(torch.randn(8, 32), scheme), activation=activation)
    assert (layer.activation, layer.scheme, layer.quantized_weight.scheme) == (activation, result, result)


@pytest.mark.parametrize(
    ("kind", "shape", "bias", "error", "says"),
    [
        (QuantizedLinear, (2, 8, 32), None, ValueError, r"weight must be of shape \[N, K\], got \[2, 8, 32\]"),
        (QuantizedLinear, (8, 32), torch.ones(7), ValueError, r"bias must be of shape \[8\]"),
        (QuantizedLinear, (8, 32), torch.ones(8, device="meta"), ValueError, "bias must be on cpu"),
        (LinearW8A8, (8, 32), None, ValueError, "weight must be of the scheme w8a8, got fp8"),
        (LinearW4, (8, 32), None, TypeError, "weight must be a W4Weight, got FP8Weight"),
    ],
)
def test_a_weight_that_does_not_fit_a_layer_is_refused(kind, shape, bias, error, says):
    with pytest.raises(error, match=f"{kind.__name__}.from_weight: {says}"):
        kind.from_weight(infiniops.quantize_weight(torch.ones(shape), "fp8"), bias)
