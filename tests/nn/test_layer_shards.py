"""A layer's shards against the layer."""

from copy import deepcopy
from functools import partial
from itertools import chain

import pytest
import torch
from support import DEFAULT_DISPATCH, FP8, H100, relative_error
from torch import nn

from infiniops import QuantizationConfig, W4Weight
from infiniops.nn import GroupedLinear, LinearFP8, LinearW4, LinearW8A8


def rounded(kind, config, k=512, n=512):
    return kind.from_float(nn.Linear(k, n), config)


def four_bit(k, group_size, scheme="w4a16"):
    return rounded(LinearW4, QuantizationConfig(scheme, group_size), k, 72)


def act_order(g_idx):
    codes, scales, zeros = torch.randint(16, (72, len(g_idx))), torch.rand(72, 5) / 99, torch.randint(16, (72, 5))
    weight = W4Weight.from_codes(codes, scales, zeros, group_size=64, g_idx=g_idx)
    return LinearW4.from_weight(weight, torch.randn(72))


def from_codes(kind, dtype, **inputs):
    return kind.from_codes((20 * torch.randn(72, 200)).to(dtype), torch.tensor(0.003), torch.randn(72), **inputs)


STATIC = {"input_scale": torch.tensor(0.03)}
SHIFTED = STATIC | {"input_zero_point": torch.tensor(9), "symmetric_input": False}
LAYERS = {  # And how far apart two roundings of the activations are, where a slice gets scales of its own.
    "w8a8": (partial(rounded, LinearW8A8, "w8a8", 200, 72), 0.015),
    "w8a8-asymmetric": (partial(from_codes, LinearW8A8, torch.int8, symmetric_input=False), 0.015),
    "w8a8-static": (partial(from_codes, LinearW8A8, torch.int8, **STATIC), 0),
    "w8a8-static-asymmetric": (partial(from_codes, LinearW8A8, torch.int8, **SHIFTED), 0),
    "fp8": (partial(rounded, LinearFP8, "fp8", 200, 72), 0.06),
    "fp8-static": (partial(from_codes, LinearFP8, FP8, input_limit=1.0, **STATIC), 0),
    "fp8-blocks": (partial(rounded, LinearFP8, "fp8_block"), 0),
    "fp8-inside-blocks": (partial(rounded, LinearFP8, "fp8_block", 256, 256), 0.06),
    "w4-whole-groups": (partial(four_bit, 512, 64), 0),
    "w4-short-last-group": (partial(four_bit, 320, 128), 0),
    "w4-cut-inside-a-word": (partial(four_bit, 300, 64), 0),
    "w4-whole-rows": (partial(four_bit, 300, -1), 0),
    "w4a8": (partial(four_bit, 320, 128, "w4a8"), 0.015),
    "w4-act-order": (lambda: act_order(torch.randperm(320) // 64), 0),
    "w4-uneven-groups": (lambda: act_order(torch.randint(5, (300,))), 0),
}


def tensors_of(module):
    return list(chain(module.parameters(), module.buffers()))


@DEFAULT_DISPATCH
@pytest.mark.parametrize("name", LAYERS)
def test_shards_make_up_their_layer(device, name):
    make, rounding = LAYERS[name]
    layer, exact = make().to(device), 2e-3 if device == "cuda" else 1e-5
    for world_size in (1, 4):
        outputs, inputs = ([layer.shard(dim, rank, world_size) for rank in range(world_size)] for dim in (0, 1))
        for dim, shards in enumerate((outputs, inputs)):
            assert torch.equal(torch.cat([shard.dequantize() for shard in shards], dim), layer.dequantize())
        for batch in (1, 3, 40):
            x = torch.randn(batch, layer.in_features, device=device)
            assert relative_error(torch.cat([shard(x) for shard in outputs], dim=1), layer(x)) < exact
            total = sum(shard(part) for shard, part in zip(inputs, x.chunk(world_size, dim=1), strict=True))
            assert relative_error(total, layer(x)) < max(exact, rounding * (world_size > 1))
        theirs = {tensor.data_ptr() for tensor in tensors_of(layer)}
        for tensor in tensors_of(nn.ModuleList(outputs + inputs)):
            assert tensor.untyped_storage().nbytes() == tensor.nbytes
            assert tensor.data_ptr() not in theirs


@pytest.mark.parametrize("name", LAYERS)
def test_shards_on_the_meta_device_take_the_real_ones_state(name):
    layer = LAYERS[name][0]()
    for dim in (0, 1):
        real, blank = layer.shard(dim, 1, 4), deepcopy(layer).to("meta").shard(dim, 1, 4)
        assert all(tensor.is_meta for tensor in tensors_of(blank))
        blank.load_state_dict(real.state_dict(), assign=True)
        assert torch.equal(blank.dequantize(), real.dequantize())


@DEFAULT_DISPATCH
def test_a_cut_inside_a_group_makes_narrower_groups(device):
    codes, scales = torch.full((64, 29568), 9), torch.arange(1, 232).expand(64, 231) / 64
    layer = LinearW4.from_weight(W4Weight.from_codes(codes, scales, group_size=128)).to(device)
    shards = [layer.shard(1, rank, 4) for rank in range(4)]
    assert {(shard.in_features, shard.group_size, shard.weight_order) for shard in shards} == {(7392, 32, None)}
    assert (sum(shard(torch.ones(1, 7392, device=device)) for shard in shards) == 231 * 232).all()


def test_shards_of_the_gpu_layout(monkeypatch):
    monkeypatch.setattr("infiniops.formats.packable.describe_device", lambda device: H100)
    layer = four_bit(320, 128)
    for dim in (0, 1):
        shards = [layer.shard(dim, rank, 4) for rank in range(4)]
        assert {shard.layout for shard in shards} == {"mma_fragments"}
        assert torch.equal(torch.cat([shard.dequantize() for shard in shards], dim), layer.dequantize())


@pytest.mark.parametrize("scheme", GroupedLinear.schemes)
def test_experts_are_each_sharded(scheme):
    layer = GroupedLinear.from_float(torch.randn(3, 256, 512), scheme)
    for dim in (0, 1):
        slices = [layer.shard(dim, rank, 2).dequantize() for rank in range(2)]
        assert torch.equal(torch.cat(slices, dim + 1), layer.dequantize())


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ((2, 0, 2), ValueError, "dim must be 0 for outputs or 1 for inputs"),
        ((0, 2, 2), ValueError, "rank must be from 0 to 1"),
        ((0, 0, 0), ValueError, "world_size must be 1 or more"),
        ((0, 0, 2.0), TypeError, "world_size must be an int"),
        ((0, 0, 4), ValueError, "out_features=6 cannot be cut into 4 .*: 1, 2, 3, 6$"),
        ((1, 0, 2), ValueError, "in_features=384 .* blocks of 128.*: 1, 3, 6, 12, 24, 48$"),
    ],
)
def test_a_shard_that_cannot_be_made_is_refused(arguments, error, says):
    with pytest.raises(error, match=says):
        LinearFP8(384, 6, block_scales=True).shard(*arguments)
