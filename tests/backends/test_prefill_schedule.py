"""Triton's prefill splits each sequence in proportion to its keys, and starts the longest splits first."""

from itertools import accumulate, groupby

import pytest
import torch
from support import HAS_GPU, on, target

from infiniops import attention_prefill, use_backend
from infiniops.backend.plan import without_plan_cache
from infiniops_backends.nvidia.attention import attend, grid
from infiniops_backends.nvidia.attention.tiling import Tiling

pytestmark = on([target("nvidia", "cuda" if HAS_GPU else "cpu")])


@pytest.fixture
def prefill(device, monkeypatch):
    """Run 4 heads over 1, in tiles of 4 tokens of which `wave` run at once. Return the results and the grid."""

    def run(starts, lengths, wave, tokens=None, **options):
        grids = []
        monkeypatch.setattr(attend, "choose_tiling", lambda *_: Tiling(16, 64, 32, 0, 32, "ieee"))
        monkeypatch.setattr(attend, "prefill_grid", lambda *args: grids.append(grid.prefill_grid(*args)) or grids[0])
        monkeypatch.setattr(Tiling, "resident_programs", lambda *_: wave)
        torch.manual_seed(0)
        keys, values = torch.randn(2, 1, 2048, 1, 32, device=device).half().expand(-1, len(lengths), -1, -1, -1)
        query = torch.randn(tokens or starts[-1], 4, 32, device=device).half()
        batch = (torch.tensor(each, device=device) for each in (lengths, starts))
        with without_plan_cache():
            results = attention_prefill(query, keys, values, *batch, return_lse=True, **options)
        return results, grids and grids[0]

    return run


def starts_of(counts, padding=0):
    return list(accumulate(counts, initial=padding))


@pytest.mark.parametrize(
    ("counts", "lengths", "wave", "window", "order"),
    [
        ([8, 8], [1024, 1024], 12, None, [(0, 2, 3), (1, 2, 3)]),
        ([1, 12, 1, 1], [70, 12, 2048, 300], 4, None, [(2, 1, 3), (3, 1, 1), (0, 1, 1), (1, 3, 1)]),
        ([1, 1, 1, 1], [128, 128, 2048, 128], 4, 128, [(0, 1, 1), (1, 1, 1), (2, 1, 1), (3, 1, 1)]),
        ([1, 0, 1], [130, 2048, 0], 40, None, [(0, 1, 2), (2, 1, 1)]),
        ([1] + [0] * 298 + [1], [100] * 299 + [1000], 2, None, [(299, 1, 2), (0, 1, 1)]),
    ],
    ids=["equal", "one long", "a window", "short", "two blocks"],
)
def test_each_split_of_each_tile_is_listed_once(prefill, counts, lengths, wave, window, order):
    """`order` has each sequence with its numbers of tiles and of splits. The spare items follow, as sequence B."""
    _, planned = prefill(starts_of(counts), lengths, wave, window=window)
    found = [list(items) for _, items in groupby(planned.items[:, :4].tolist(), key=lambda item: item[0])]
    expected = [
        [[sequence, tile, split, splits] for tile in reversed(range(tiles)) for split in range(splits)]
        for sequence, tiles, splits in order
    ]
    assert found == [*expected, [[len(counts), -1 - spare, 0, 1] for spare in range(len(found[-1]))]]


@pytest.mark.parametrize(
    ("counts", "lengths", "wave"),
    [
        ([9, 1, 3], [9, 2048, 140], 7),
        ([5, 2, 1], [700, 900, 1], 25),
        ([2], [1500], 40),
        ([4] * 5 + [1] * 3, [402] * 5 + [0] * 3, 8),
        ([40], [200], 100),
    ],
    ids=["several steps of the combine", "16 in a step", "64 in a step", "all round up", "empty splits"],
)
def test_split_and_whole_sequences_between_padding(prefill, device, counts, lengths, wave):
    starts = starts_of(counts, padding=1)
    arguments, sinks = (starts, lengths, wave, starts[-1] + 2), torch.tensor([-1.0, 0, 1, 5], device=device)
    got, planned = prefill(*arguments, sinks=sinks)
    with use_backend("reference"):
        expected, _ = prefill(*arguments, sinks=sinks)
    torch.testing.assert_close(got, expected, rtol=0, atol=0.004)
    _, splits, first = planned.splits.split_tokens[planned.splits.split_tokens[:, 1] > 1].T
    assert 0 < 4 * (first + splits).max() <= len(planned.splits.partials)
