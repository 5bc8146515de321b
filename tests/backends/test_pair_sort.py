"""Triton's sort of the routed pairs, on more of them than one block holds."""

import pytest
import torch
from support import ALL_TARGETS, on

from infiniops.backend import Call, Mixture, Plan
from infiniops.device import describe_device
from infiniops.utils.arithmetic import next_power_of_two
from infiniops_backends.nvidia.moe.sort import sort_pairs


@on([each for each in ALL_TARGETS if each.id.startswith("nvidia")])
@pytest.mark.parametrize(("tokens", "low", "high"), [(1, 0, 7), (5, -2, 9), (900, -1, 8), (900, 3, 4), (40, 7, 8)])
def test_the_tiles_cover_each_pair_once_in_order(device, tokens, low, high):
    ids = torch.randint(low, high, (3, tokens), device=device).T
    call = Call("moe", describe_device(ids.device), torch.float16, next_power_of_two(tokens), Mixture(7, 64, 64, 3))
    schedule = sort_pairs(plan := Plan(), call, ids)
    schedule.row_tiles.fill_(-1)
    plan.run()
    pairs, tiles = schedule.pairs.tolist(), schedule.row_tiles.tolist()
    expected = sorted((expert, pair) for pair, expert in enumerate(ids.flatten().tolist()) if 0 <= expert < 7)
    assert [(expert, pair) for expert, first, stop in tiles for pair in pairs[first:stop]] == expected
    assert all(0 <= first <= stop <= first + 128 for _, first, stop in tiles)
