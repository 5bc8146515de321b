"""What every format in the table promises, for one matrix and for a stack of experts."""

import copy
import io
import pickle
from dataclasses import FrozenInstanceError, replace
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import DEFAULT_DISPATCH, relative_error

from infiniops import QuantizationConfig, QuantizedWeight, W4Weight, quantize_weight
from infiniops.formats.packable import PackableWeight
from infiniops.formats.schemes import FORMATS
from infiniops.nn import QuantizedLinear

EVERY_SCHEME = pytest.mark.parametrize("scheme", FORMATS)
MATRIX_AND_STACK = pytest.mark.parametrize("experts", [(), (3,)], ids=["matrix", "stack"])
ROUNDING = {"w8a8": 0.01, "fp8": 0.03, "fp8_block": 0.03, "w4a16": 0.11, "w4a8": 0.11}
ROUNDING |= {"w8a16": 0.01, "fp8a16": 0.03, "mxfp4": 0.12, "nvfp4": 0.1}
"""The relative error of normal values, from the number of levels. Any other format must do as well as 4 bits."""


def assert_same(weight, other):
    assert (type(weight), weight.scheme, weight.shape) == (type(other), other.scheme, other.shape)
    assert torch.equal(weight.dequantize().cpu(), other.dequantize().cpu())


def addresses(weight):
    return {tensor.untyped_storage().data_ptr() for tensor in weight.tensors.values()}


@EVERY_SCHEME
@MATRIX_AND_STACK
def test_a_weight_approximates_the_float_one(scheme, experts):
    original = torch.randn(*experts, 200, 130).mT.requires_grad_()
    weight = quantize_weight(original, scheme)
    assert isinstance(weight, QuantizedWeight)
    assert (weight.scheme, weight.shape, weight.layout) == (scheme, (*experts, 130, 200), "plain")
    assert relative_error(weight.dequantize(), original.detach()) < ROUNDING.get(scheme, 0.15)
    assert torch.equal(weight.dequantize(torch.bfloat16), weight.dequantize().bfloat16())
    assert torch.equal(weight.dequantize(torch.float64).float(), weight.dequantize())
    assert weight.nbytes == sum(tensor.untyped_storage().nbytes() for tensor in weight.tensors.values())
    assert all(tensor.is_contiguous() and not tensor.requires_grad for tensor in weight.tensors.values())


@EVERY_SCHEME
def test_a_weight_is_a_frozen_record_of_tensors_and_constants(scheme):
    """The plan cache keys on the constants, and swaps the tensors."""
    weight = quantize_weight(torch.randn(8, 32), scheme).prepack()
    hash(tuple(value for name, value in vars(weight).items() if name not in weight.tensors))
    assert_same(replace(weight, **{name: tensor.clone() for name, tensor in weight.tensors.items()}), weight)
    with pytest.raises(FrozenInstanceError):
        weight.shape = (1, 1)


@DEFAULT_DISPATCH
@EVERY_SCHEME
def test_each_expert_is_its_own_weight(device, scheme):
    original = torch.randn(3, 130, 200, device=device) * torch.tensor([1e-3, 1, 1e3], device=device)[:, None, None]
    alone = [quantize_weight(matrix, scheme) for matrix in original]
    stack = quantize_weight(original, scheme)
    assert_same(QuantizedWeight.stack([each.prepack() for each in alone]), stack)
    for index, expected in enumerate(alone):
        expert, packed = stack.prepack().expert(index), expected.prepack()
        assert_same(expert, expected)
        assert expert.layout == packed.layout
        assert all(torch.equal(tensor, packed.tensors[name]) for name, tensor in expert.tensors.items())
    assert addresses(stack.expert(1)) == addresses(stack)


@DEFAULT_DISPATCH
@EVERY_SCHEME
@MATRIX_AND_STACK
@pytest.mark.parametrize("world_size", [1, 2, 8])
def test_shards_hold_the_same_values(device, scheme, experts, world_size):
    weight = quantize_weight(torch.randn(*experts, 256, 256, device=device), scheme).prepack()
    for dim in (0, 1):
        shards = [weight.shard(dim, rank, world_size) for rank in range(world_size)]
        assert {(shard.scheme, shard.layout) for shard in shards} == {(scheme, "plain")}
        assert torch.equal(torch.cat([shard.dequantize() for shard in shards], dim - 2), weight.dequantize())
        assert not addresses(shards[-1]) & addresses(weight)


@MATRIX_AND_STACK
def test_a_cut_inside_a_word_of_codes(experts):
    weight = quantize_weight(torch.randn(*experts, 4, 300), QuantizationConfig("w4a8", 64))
    shards = [weight.shard(1, rank, 4).prepack() for rank in range(4)]
    assert torch.equal(torch.cat([shard.dequantize() for shard in shards], -1), weight.dequantize())
    assert {shard.scheme for shard in shards} == {"w4a8"}


@EVERY_SCHEME
@MATRIX_AND_STACK
def test_concat_joins_outputs(scheme, experts):
    parts = [quantize_weight(torch.randn(*experts, n, 200), scheme).prepack() for n in (256, 128, 7)]
    whole = QuantizedWeight.concat(parts)
    assert (whole.scheme, whole.shape, whole.layout) == (scheme, (*experts, 391, 200), "plain")
    assert torch.equal(whole.dequantize(), torch.cat([part.dequantize() for part in parts], -2))


def act_order(g_idx):
    return W4Weight.from_codes(torch.randint(16, (4, 64)), torch.rand(4, 2), group_size=32, g_idx=g_idx)


def test_act_order_is_shared_by_concat_and_kept_apart_by_stack():
    g_idx = torch.randperm(64) // 32
    first, second, other = act_order(g_idx), act_order(g_idx), act_order(g_idx.flip(0))
    assert torch.equal(W4Weight.concat([first, second]).dequantize()[4:], second.dequantize())
    assert torch.equal(W4Weight.stack([first, other]).prepack().dequantize()[1], other.dequantize())
    with pytest.raises(ValueError, match="the same order"):
        W4Weight.concat([first, other])


def quantized(scheme, *shape, group_size=128):
    return quantize_weight(torch.randn(shape), QuantizationConfig(scheme, group_size))


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: QuantizedWeight.concat([]), ValueError, "one weight or more"),
        (lambda: QuantizedWeight.concat([torch.ones(2, 2)]), TypeError, "a list of QuantizedWeights"),
        (lambda: QuantizedWeight.concat([quantized("w4a16", 2, 8), quantized("w4a8", 2, 8)]), ValueError, "w4a8"),
        (lambda: QuantizedWeight.concat([quantized("w4a16", 2, 7), quantized("w4a16", 2, 8)]), ValueError, "only in N"),
        (lambda: QuantizedWeight.concat([quantized("fp8_block", 64, 8)] * 2), ValueError, "multiple of 128 outputs"),
        (
            lambda: QuantizedWeight.concat([quantized("w4a16", 2, 96, group_size=size) for size in (48, 64)]),
            ValueError,
            "group_size",
        ),
        (lambda: QuantizedWeight.stack([quantized("fp8", 2, 8), quantized("fp8", 1, 8)]), ValueError, "stored alike"),
        (lambda: QuantizedWeight.stack([quantized("fp8", 2, 2, 8)]), ValueError, r"of shape \[N, K\]"),
        (lambda: quantized("fp8", 2, 8).expert(0), ValueError, r"of shape \[E, N, K\]"),
        (lambda: quantized("fp8", 2, 2, 8).expert(2), IndexError, "index must be from 0 to 1"),
        (lambda: quantized("fp8_block", 2, 8, 384).shard(1, 0, 2), ValueError, "in_features=384 .* blocks of 128"),
        (lambda: quantized("fp8", 2, 8).repack("cpu_panels"), ValueError, "only the layout 'plain'"),
        (lambda: quantized("fp8", 2, 8).dequantize(torch.int8), TypeError, "dtype must be"),
    ],
)
def test_what_would_change_a_value_is_refused(call, error, says):
    with pytest.raises(error, match=says):
        call()


def saved_and_loaded(weight):
    torch.save(weight, file := io.BytesIO())
    with torch.serialization.safe_globals([type(weight)]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@DEFAULT_DISPATCH
@EVERY_SCHEME
@MATRIX_AND_STACK
def test_copies_keep_the_scheme_and_the_values(device, scheme, experts):
    weight = quantize_weight(torch.randn(*experts, 20, 200, device=device), scheme).prepack()
    for stored in (pickle.loads(pickle.dumps(weight)), saved_and_loaded(weight)):
        assert_same(stored, weight)
        assert stored.layout == "plain"
    for resident in (copy.deepcopy(weight), weight.to(device)):
        assert_same(resident, weight)
        assert resident.layout == weight.layout
    assert not addresses(copy.deepcopy(weight)) & addresses(weight)
    assert_same(weight.to("cpu"), weight)
    assert (weight.to("meta").scheme, weight.to("meta").nbytes) == (scheme, weight.unpack().nbytes)


@EVERY_SCHEME
def test_another_process_would_get_the_resident_tensors(scheme):
    weight = quantize_weight(torch.randn(2, 20, 200), scheme).prepack()
    received = pickle.loads(ForkingPickler.dumps(weight))
    assert_same(received, weight)
    assert (received.layout, addresses(received)) == (weight.layout, addresses(weight))


@EVERY_SCHEME
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32), (2, 0, 32), (2, 4, 0), (2, 4, 32)])
def test_empty_and_meta_weights(scheme, device, shape):
    weight = quantize_weight(torch.ones(shape, device=device), scheme).prepack()
    for same in (weight, weight.shard(0, 0, 1), weight.shard(1, 0, 1), QuantizedWeight.concat([weight])):
        assert (same.shape, same.dequantize().shape, same.device.type) == (shape, shape, device)


@pytest.mark.parametrize("scheme", FORMATS)
def test_a_pickled_expert_leaves_the_stack_behind(scheme):
    expert = quantize_weight(torch.randn(32, 128, 128), scheme).expert(3)
    assert len(stored := pickle.dumps(expert)) < 2 * expert.nbytes
    assert torch.equal(pickle.loads(stored).dequantize(), expert.dequantize())


@pytest.mark.parametrize("scheme", FORMATS)
def test_the_widest_float32_range_stays_finite(scheme):
    original = torch.tensor([[2e38, -2e38, 1e38]])
    assert relative_error(quantize_weight(original, scheme).dequantize(), original) < 0.15


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda weight: weight.concat([weight, torch.ones(2, 16)]), "got one with a Tensor"),
        (lambda weight: weight.to(torch.float16), "device must be a torch.device"),
        (lambda weight: QuantizedWeight.quantize(torch.ones(2, 16)), "call quantize_weight"),
        (lambda weight: QuantizedLinear(16, 2), "use from_float or from_weight"),
        (lambda weight: quantize_weight(torch.ones(2, 16).to_sparse(), "fp8"), "must be a dense tensor"),
        (lambda weight: quantize_weight(torch.full((2, 16), 1e300, dtype=torch.float64), "fp8"), "finite in float32"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(quantize_weight(torch.ones(2, 16), "w8a8"))


def test_a_packable_format_needs_a_layout_field():
    with pytest.raises(TypeError, match="needs the field `layout"):
        type("Forgetful", (PackableWeight,), {})
