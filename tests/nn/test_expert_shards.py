"""The shards of a layer of experts against the layer."""

import pickle

import pytest
import torch
from support import DEFAULT_DISPATCH, relative_error

from infiniops import QuantizationConfig, W4Weight
from infiniops.formats.schemes import FORMATS
from infiniops.nn import Experts

E, H = 5, 64
ROUNDING = {"w8a8": 0.015, "w4a8": 0.015, "fp8": 0.06}  # A slice of the gated values gets a scale of its own.


def options(inner):
    return {"gate_up_bias": torch.randn(E, 2 * inner), "down_bias": torch.randn(E, H), "gating": "gpt_oss"}


def rounded(config, inner, device="cpu"):
    weights = torch.randn(E, 2 * inner, H) / 8, torch.randn(E, H, inner) / 8
    return Experts.from_float(*weights, config, **options(inner), device=device)


def assert_add_up(shards, layer, error=1e-5):
    """Some ids lie outside the layer's range, on both sides."""
    device = layer.down.bias.device
    routed = [each.to(device) for each in (torch.randn(9, H), torch.randint(-1, E + 1, (9, 3)), torch.rand(9, 3))]
    total = sum(shard(*routed) for shard in shards)
    assert relative_error(total, layer(*routed)) < error + 0.01 * total.is_cuda


@pytest.mark.parametrize("scheme", FORMATS)
def test_shards_of_uneven_sizes_keep_every_weight_and_add_up(scheme):
    layer = rounded(scheme, 640 if scheme == "fp8_block" else 352)
    gate_up, down = layer.dequantize()
    shards = [layer.shard(rank, 4) for rank in range(4)]
    firsts, seconds = zip(*(shard.dequantize() for shard in shards), strict=True)
    assert torch.equal(torch.cat([each.unflatten(1, (2, -1)) for each in firsts], dim=2).flatten(1, 2), gate_up)
    assert torch.equal(torch.cat(seconds, dim=2), down)
    assert [shard.down.bias is not None for shard in shards] == [True, False, False, False]
    assert_add_up(shards, layer, ROUNDING.get(scheme, 1e-4))

    shards = [layer.shard(rank, 2, expert_parallel=True) for rank in range(2)]
    assert [(shard.first_expert, shard.num_experts) for shard in shards] == [(0, 2), (2, 3)]
    assert all(each.untyped_storage().nbytes() == each.nbytes for shard in shards for each in shard.buffers())
    assert_add_up(pickle.loads(pickle.dumps(shards)), layer)


@DEFAULT_DISPATCH
@pytest.mark.parametrize(("inner", "group_size", "ranks"), [(352, 128, 2), (100, 48, 3), (40, 32, 4), (96, -1, 1)])
def test_a_cut_may_fall_anywhere_in_a_group(device, inner, group_size, ranks):
    layer = rounded(QuantizationConfig("w4a16", group_size), inner, device)
    assert_add_up([layer.shard(rank, ranks) for rank in range(ranks)], layer)
    halves = [layer.shard(rank, 2, expert_parallel=True) for rank in range(2)]
    assert_add_up([half.shard(rank, ranks) for half in halves for rank in range(ranks)], layer)


@pytest.mark.parametrize("groups", [torch.arange(128) // 32, (torch.arange(128) + 8) // 32], ids=["even", "padded"])
def test_act_order_slices_hold_whole_groups(groups):
    def shuffled(n, groups):
        codes, scales = torch.randint(16, (n, len(groups))), torch.rand(n, 5) / 30
        return W4Weight.from_codes(codes, scales, group_size=32, g_idx=groups[torch.randperm(len(groups))])

    stacks = (W4Weight.stack([shuffled(*each) for _ in range(E)]) for each in ((256, groups[:H]), (H, groups)))
    layer = Experts.from_weights(*stacks, **options(128))
    shards = [layer.shard(rank, 2) for rank in range(2)]
    assert all(shard.down.quantized_weight.order is None for shard in shards)
    assert_add_up(shards, layer)


def test_what_cannot_be_cut_is_named():
    layer = rounded("fp8_block", 256)
    for call, error, says in [
        (lambda: layer.shard(0, 4), ValueError, "256 in blocks of 128, which expert parallelism .*: 1, 2$"),
        (lambda: rounded("fp8_block", 320).shard(0, 2), ValueError, "320 in blocks of 128.*: 1$"),
        (lambda: layer.shard(0, 6, expert_parallel=True), ValueError, "only 5 experts; .*: 1, 2, 3, 4, 5$"),
        (lambda: layer.shard(2, 2), ValueError, "rank must be from 0 to 1"),
        (lambda: layer.shard(0, 2, expert_parallel="no"), TypeError, "expert_parallel must be True or False"),
    ]:
        with pytest.raises(error, match=says):
            call()
    second, third = (layer.shard(rank, 5, expert_parallel=True) for rank in (1, 2))
    with pytest.raises(RuntimeError, match="first_expert=1, and this one has first_expert=2"):
        third.load_state_dict(second.state_dict())
