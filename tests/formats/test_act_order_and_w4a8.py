"""Act-order and W4A8: the weight, known values on every backend, and the layer."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from support import COMPILED_TARGETS, DEFAULT_DISPATCH, on, relative_error
from torch import nn

import infiniops
from infiniops import W4Weight, linear_w4
from infiniops.nn import LinearW4

ACTIVATIONS = pytest.mark.parametrize("activation", [None, "int8"])
USUAL, UNEVEN = (32, 32, 32, 4), (3, 0, 70, 27)
COUNTS = pytest.mark.parametrize("counts", [USUAL, UNEVEN], ids=["usual", "uneven"])


def shuffled(counts, device="cpu", n=24):
    """An act-order weight with that many columns in each group, and its values."""
    g_idx = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts))]
    groups = (n, len(counts))
    codes, scales, zeros = torch.randint(16, (n, len(g_idx))), torch.rand(groups), torch.randint(16, groups)
    weight = W4Weight.from_codes(*(t.to(device) for t in (codes, scales, zeros)), group_size=32, g_idx=g_idx.to(device))
    return weight, (codes - zeros[:, g_idx]) * scales[:, g_idx]


@pytest.mark.parametrize(
    ("counts", "stored_columns", "group_size"), [(USUAL, 100, 32), (UNEVEN, 128, 16), ((0, 64, 30, 32), 128, 32)]
)
def test_columns_are_stored_by_group_with_little_padding(counts, stored_columns, group_size):
    weight, values = shuffled(counts)
    assert (weight.shape, weight.stored.shape, weight.group_size) == (values.shape, (24, stored_columns), group_size)
    real = weight.order >= 0
    assert torch.equal(weight.stored.dequantize()[:, real], values[:, weight.order[real]])
    packed = weight.prepack()
    for other in (weight, packed, packed.to("cpu"), copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(other.dequantize(), values)


def test_groups_that_are_already_in_order_need_no_order():
    scales, g_idx = torch.rand(2, 9), 3 + torch.arange(70) // 32
    weight = W4Weight.from_codes(torch.full((2, 70), 9), scales, group_size=32, g_idx=g_idx)
    assert weight.order is None
    assert torch.equal(weight.dequantize(), scales[:, g_idx])


@ACTIVATIONS
def test_shards_that_cut_a_group_add_up_to_the_whole(device, activation):
    k, shard = 29568, 7392
    codes, scales, g_idx = torch.full((2, shard), 9), torch.arange(462.0).view(2, 231), torch.arange(k) // 128
    x = torch.full((1, shard), 127.0, device=device)
    shards = [W4Weight.from_codes(codes, scales / 128, group_size=128, g_idx=part) for part in g_idx.split(shard)]
    total = sum(linear_w4(x, each.to(device).prepack(), activation=activation).cpu() for each in shards)
    torch.testing.assert_close(total[0], 127 * scales.sum(dim=1))


def test_padding_counts_as_zero_beside_infinity(device):
    """A product of padding and a real column would be infinity times zero, or of the other sign."""
    weight = W4Weight.from_codes(torch.full((2, 40), 9), torch.ones(2, 2), group_size=32, g_idx=torch.arange(40) % 2)
    x = torch.ones(3, 40, device=device).half()
    x[0, 0] = x[1, -1] = torch.inf
    assert linear_w4(x, weight.to(device).prepack()).tolist() == [[torch.inf] * 2, [torch.inf] * 2, [40, 40]]


@ACTIVATIONS
def test_an_order_out_of_range_reads_nothing_outside_the_input(device, activation):
    weight = W4Weight.from_codes(torch.full((2, 64), 9), torch.ones(2, 2), group_size=32)
    order = torch.tensor([2**31 - 1, -(2**31), 64, -2] * 16, dtype=torch.int32)
    weight, room = replace(weight, order=order).to(device).prepack(), torch.full((3, 192), torch.nan, device=device)
    assert linear_w4(room[1:2, 64:128].fill_(1), weight, activation=activation).isfinite().all()
    assert weight.dequantize().isfinite().all()


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("group_size", [16, 48, 128, -1])
def test_w4a8_sums_the_largest_products_exactly(device, group_size, m):
    groups = (2, 1 if group_size == -1 else 384 // group_size)
    codes = torch.tensor([[15], [0]]).expand(2, 384)
    weight = W4Weight.from_codes(codes, torch.ones(groups), 15 - codes[:, : groups[1]], group_size=group_size)
    x, bias = torch.full((m, 384), -254.0, device=device), torch.full((2,), 0.5, device=device)
    x[:, 0] = 0.9  # Under half a step.
    result = linear_w4(x, weight.to(device).prepack(), bias, activation="int8")
    assert result.tolist() == [[0.5 - 383 * 254 * 15, 0.5 + 383 * 254 * 15]] * m


def test_w4a8_of_a_row_of_zeros_is_the_bias(device):
    x, bias = torch.zeros(1, 100, device=device).half(), torch.full((24,), 0.5, device=device).half()
    assert (linear_w4(x, shuffled(USUAL, device)[0].prepack(), bias, activation="int8") == 0.5).all()


def test_the_schemas_work_without_their_optional_arguments():
    weight, x, out = W4Weight.quantize(torch.randn(8, 64)), torch.randn(2, 64), torch.empty(2, 8)
    arguments = (x, weight.codes, weight.scales, weight.zeros, 8, 128, "plain", None)
    torch.ops.infiniops.linear_w4.out(*arguments, out)
    assert torch.equal(out, linear_w4(x, weight))
    assert torch.equal(out, torch.ops.infiniops.linear_w4(*arguments))


@DEFAULT_DISPATCH
def test_both_forms_compile_with_a_dynamic_batch(device):
    layer = LinearW4.from_weight(shuffled(UNEVEN, device)[0], activation="int8")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (32, 33):
        x = torch.randn(m, 100, device=device, requires_grad=True)
        assert torch.equal(compiled(x), layer(x))
    with pytest.raises(RuntimeError, match="inference only"):
        layer(x).sum().backward()


@on(COMPILED_TARGETS)
def test_the_w4a8_preset_quantizes_tokens(device):
    layer = infiniops.quantize_(nn.Sequential(nn.Linear(200, 50, device=device)), "w4a8")[0]
    x = torch.randn(3, 200, device=device)
    q, scale, _ = infiniops.quantize_int8(x)
    expected = (q.double() @ layer.dequantize().double().T) * scale + layer.bias
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert relative_error(each(x), expected) < 1e-5


@DEFAULT_DISPATCH
@COUNTS
def test_a_layer_keeps_its_order_through_moves_copies_and_state_dicts(device, counts):
    (weight, values), bias, x = shuffled(counts), torch.randn(24), torch.randn(2, 100)
    layer, assigned = LinearW4.from_weight(weight, bias).to(device, torch.float32), LinearW4(100, 24, device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    emptied.load_state_dict(layer.state_dict())
    for each in (layer, assigned, emptied, copy.deepcopy(layer).cpu(), pickle.loads(pickle.dumps(layer))):
        assert each.layout != "plain"
        assert torch.equal(each.dequantize().cpu(), values)
        assert relative_error(each(x.to(each.bias.device)), x @ values.T + bias) < 0.002


@DEFAULT_DISPATCH
def test_a_captured_graph_sees_a_loaded_order(device):
    layer = LinearW4(100, 24, False, device, group_size=32, act_order=True)
    other, x = LinearW4.from_weight(shuffled(USUAL, device)[0]), torch.randn(2, 100, device=device)
    graph, places = infiniops.capture(layer, x), [tensor.data_ptr() for tensor in layer.buffers()]
    layer.load_state_dict(other.state_dict())
    assert places == [tensor.data_ptr() for tensor in layer.buffers()]
    assert torch.equal(graph(x), other(x))


def test_loading_a_layer_leaves_the_weight_that_it_was_built_from():
    weight, values = shuffled(USUAL)
    packed = weight.prepack()
    LinearW4.from_weight(packed).load_state_dict(LinearW4.from_weight(shuffled(USUAL)[0]).state_dict())
    assert torch.equal(packed.dequantize(), values)


@pytest.mark.parametrize(
    ("counts", "act_order", "says"),
    [
        (USUAL, False, "with act_order=True"),
        ((30, 32, 32, 6), True, "by from_weight"),
        (None, True, "without act_order"),
    ],
)
def test_another_kind_of_order_needs_assign(counts, act_order, says):
    weight = shuffled(counts)[0] if counts else W4Weight.quantize(torch.randn(24, 100), 32)
    layer = LinearW4(100, 24, False, group_size=weight.group_size, act_order=act_order)
    before, state = layer.dequantize(), LinearW4.from_weight(weight).state_dict()
    with pytest.raises(RuntimeError, match=says):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.dequantize(), before)
    layer.load_state_dict(state, assign=True)
    assert torch.equal(layer.dequantize(), weight.dequantize())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("first", [100, -2, -1, 1, 0.0])
def test_a_loaded_order_must_hold_each_column_once(first, assign):
    layer = LinearW4.from_weight(shuffled(USUAL)[0])
    order = torch.tensor([first, *range(1, 100)], dtype=torch.int32 if isinstance(first, int) else torch.float32)
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match="weight_order must"):
        layer.load_state_dict(layer.state_dict() | {"weight_order": order}, assign=assign)
    assert torch.equal(layer.dequantize(), before)


def test_act_order_on_the_meta_device():
    with torch.device("meta"):
        weight = W4Weight.from_codes(torch.ones(8, 100).int(), torch.ones(8, 4), group_size=32, g_idx=torch.arange(100))
        for layer in (LinearW4.from_weight(weight), LinearW4(100, 8, act_order=True, activation="int8")):
            assert layer(torch.empty(3, 100)).shape == (3, 8)
            assert layer.state_dict()["weight_order"].shape == (100,)


@pytest.mark.parametrize(
    ("changes", "error", "says"),
    [
        ({"weight": torch.ones(24, 100)}, TypeError, "weight must be a W4Weight"),
        ({"bias": torch.ones(100)}, ValueError, r"bias must be of shape \[24\]"),
        ({"bias": torch.ones(24, device="meta")}, ValueError, "bias must be on cpu"),
        ({"activation": "fp8"}, ValueError, "activation must be None or 'int8'"),
    ],
)
def test_from_weight_refuses_bad_arguments(changes, error, says):
    with pytest.raises(error, match=f"LinearW4.from_weight: {says}"):
        LinearW4.from_weight(**{"weight": shuffled(USUAL)[0]} | changes)
