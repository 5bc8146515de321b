"""Triton's decode attention splits each sequence in proportion to its keys."""

from collections import defaultdict

import pytest
import torch
import triton
import triton.language as tl
from support import HAS_GPU, on, target

from infiniops import attention_decode, use_backend
from infiniops.backend.plan import without_plan_cache
from infiniops_backends.nvidia.attention.load_balance import find_split, group_size, plan_balance
from infiniops_backends.nvidia.attention.tiling import Tiling

pytestmark = on([target("nvidia", "cuda" if HAS_GPU else "cpu")])


@triton.jit
def list_items(found, lengths, batch, reach, groups, shares, split_items, GROUP: tl.constexpr):
    item, balance = tl.program_id(0), (groups, shares, split_items)
    sequence, split, splits, first = find_split(item, balance, (lengths, 1, batch, reach), 999, 64, GROUP)
    tl.store(found + 4 * item, sequence)
    tl.store(found + 4 * item + 1, split)
    tl.store(found + 4 * item + 2, splits)
    tl.store(found + 4 * item + 3, first)


def work_items(lengths, wave, device, reach=2**31 - 1):
    """Return each sequence's items as (split, splits, first split item), and the room for all split items."""
    batch = len(lengths)
    balance = plan_balance(batch, wave)
    found = torch.empty(balance.items(batch), 4, dtype=torch.int64, device=device)
    list_items[(len(found),)](found, torch.tensor(lengths, device=device), batch, reach, *balance, group_size(batch))
    items = defaultdict(list)
    for sequence, *rest in found.tolist():
        items[sequence].append(rest)
    return [items[sequence] for sequence in range(batch)], balance.groups * balance.split_items


@pytest.mark.parametrize(
    ("lengths", "splits"),
    [
        ([4096] * 16, [4] * 16),
        ([4096] * 31 + [0], [2] * 31 + [1]),
        ([4090] * 32 + [4200], [2] * 33),
        ([512] * 20 + [32768] + [512] * 43, [1] * 20 + [32] + [1] * 43),
        ([0, -5, 0, 0, 0], [1] * 5),
        ([200, 0, 1, 0, 0], [4, 1, 1, 1, 1]),
        ([6400] * 41 + [0] * 25, [2] * 41 + [1] * 25),
        ([0] * 298 + [2**40, 2**20], [1] * 298 + [66, 66]),
    ],
    ids=["equal", "a full warp", "nearly equal", "one long", "empty", "short", "all round up", "two groups"],
)
def test_each_split_is_one_work_item_with_a_state_of_its_own(device, lengths, splits):
    items, room = work_items(lengths, 66, device)
    assert [[item[:2] for item in each] for each in items] == [[[i, count] for i in range(count)] for count in splits]
    states = [first + split for each in items for split, count, first in each if count > 1]
    assert len(set(states)) == len(states) and set(states) <= set(range(room))


def test_only_the_keys_in_a_window_count(device):
    items, _ = work_items([2**20] + [4096] * 15, 66, device, reach=4096)
    assert [len(each) for each in items] == [4] * 16


@pytest.mark.parametrize(("tokens", "ratio", "window"), [(1, 3, None), (2, 9, 600)])
def test_a_batch_with_a_few_long_sequences(device, tokens, ratio, window, monkeypatch):
    """The longest has more splits than the combine takes in one step."""
    monkeypatch.setattr(Tiling, "resident_programs", lambda *_: 24 * tokens)
    keys, values = torch.randn(2, 64, 16, 2, 128, device=device).half()
    query = torch.randn(6, tokens, 2 * ratio, 128, device=device).half()
    lengths, table = (
        torch.tensor([5, 1024, 0, 300, 2, 40], device=device),
        torch.arange(64, device=device).expand(6, -1),
    )
    options = {"window": window, "sinks": torch.randn(2 * ratio, device=device), "return_lse": True}
    with without_plan_cache():
        got = attention_decode(query, keys, values, lengths, table, **options)
    with use_backend("reference"):
        expected = attention_decode(query, keys, values, lengths, table, **options)
    torch.testing.assert_close(got, expected, rtol=0, atol=0.004)
