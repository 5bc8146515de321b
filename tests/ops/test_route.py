"""The routers on ties, rounding and values that are not finite, which their conformance cases leave out."""

import pytest
import torch
from support import ALL_TARGETS, DEFAULT_DISPATCH, on, target

from infiniops import linear_route, route

NAN, INF = torch.nan, torch.inf
ROUTERS = on([*(each for each in ALL_TARGETS if each.id != "cupy-cuda"), target(None, "cuda")])


def routed(device, rows, top_k, bias=None, **options):
    bias = None if bias is None else torch.tensor(bias, device=device)
    ids, weights = route(torch.tensor(rows, dtype=torch.float32, device=device), top_k, bias=bias, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    return ids.tolist(), weights.cpu()


@ROUTERS
def test_a_tie_goes_to_the_lower_index(device):
    ids, weights = routed(device, [[0, 0, 0, 0, 0, 0], [1, 2, 1, 2, 0, 1]], 3)
    assert ids == [[0, 1, 2], [1, 3, 0]]
    torch.testing.assert_close(weights[0], torch.full((3,), 1 / 3))
    # The first and last runs tie behind the second. Their best experts then tie with one of the second's.
    assert routed(device, [[1, 0, 2, 1, 1, 0]], 3, groups=3, top_groups=2)[0] == [[2, 0, 3]]


@ROUTERS
def test_a_run_scores_its_two_best_and_the_bias_only_chooses(device):
    rows, bias = [[0, 0, 0, 0, 0, 0]], [-1.0, -4.0, -4.0, -2.0, -9.0, -1.5]
    ids, weights = routed(device, rows, 3, bias, scoring="sigmoid", groups=2, normalize=False, scale=3.0)
    assert (ids, weights.tolist()) == ([[5, 3, 4]], [[1.5, 1.5, 1.5]])


@ROUTERS
def test_nan_ranks_lowest_and_ids_stay_distinct(device):
    rows = [[NAN, 1, -INF, 2, INF, NAN], [NAN] * 6, [-INF] * 6]
    ids, weights = routed(device, rows, 5, scoring="sigmoid", normalize=False)
    assert ids == [[4, 3, 1, 2, 0], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]
    assert weights[0].isnan().tolist() == [False] * 4 + [True]
    assert routed(device, rows[2:], 5, scoring="sigmoid")[1].tolist() == [[0] * 5]
    ids, weights = routed(device, [*rows, [0, -INF, -INF, 1, -INF, -INF]], 3)
    assert ids == [[0, 1, 2]] * 3 + [[3, 0, 1]]
    assert weights[:3].isnan().all() and weights[3].isfinite().all()


@ROUTERS
def test_a_losing_run_never_competes(device):
    bias = [0.0, 0.0, 0.0, 1.0, -INF, 1.0]
    assert routed(device, [[0] * 6, [0, 0, 0, 0, NAN, 0]], 3, bias, scoring="sigmoid", groups=2)[0] == [[3, 5, 4]] * 2


@DEFAULT_DISPATCH
def test_it_compiles_with_a_dynamic_batch(device):
    def choose(logits):
        return route(logits, 2, groups=2, scoring="sigmoid", scale=2.5), linear_route(logits, router, 2)

    router = torch.randn(6, 8, device=device)
    compiled = torch.compile(choose, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 5):
        logits = torch.randn(tokens, 8, device=device)
        torch.testing.assert_close(compiled(logits), choose(logits), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.zeros(8)}, ValueError, r"logits must be of shape \[T, E\]"),
        ({"logits": torch.zeros(2, 8).long()}, TypeError, "logits must be torch.float16"),
        ({"top_k": 0}, ValueError, "top_k must be from 1 to the 8 experts"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int"),
        ({"top_k": 3, "groups": 4}, ValueError, "top_k must be from 1 to the 2 experts that compete"),
        ({"groups": 3}, ValueError, "groups must be a divisor of the 8 experts"),
        ({"top_groups": 2}, ValueError, "top_groups must be from 1 to groups=1"),
        ({"scoring": "relu"}, ValueError, "scoring must be 'softmax' or 'sigmoid'"),
        ({"normalize": "no"}, TypeError, "normalize must be True or False"),
        ({"bias": torch.zeros(7)}, ValueError, r"bias must be of shape \[8\]"),
        ({"scale": NAN}, ValueError, "scale must be finite"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=f"route: {message}"):
        route(**{"logits": torch.zeros(2, 8), "top_k": 2} | changes)


@ROUTERS
def test_linear_route_rounds_its_logits_once(device):
    """Experts 0 and 1 tie in float16, and expert 2 leads only if its bias is added before the rounding."""
    x, router, bias = torch.zeros(1, 8), torch.zeros(3, 8), torch.tensor([0, 0, 2**-12])
    x[0, :2], router[:, 0], router[1:, 1] = 1, 1, 2**-12
    router[2, 1] = 2**-11
    x, router, bias = (each.to(device, torch.float16) for each in (x, router, bias))
    with torch.autocast(device, torch.bfloat16):
        assert linear_route(x, router, 3)[0].tolist() == [[0, 1, 2]]
        assert linear_route(x, router, 3, router_bias=bias)[0].tolist() == [[2, 0, 1]]


@ROUTERS
def test_a_nan_input_stays_in_its_token(device):
    x, router = (torch.randn(rows, 64, device=device).half() for rows in (3, 8))
    clean = linear_route(x, router, 2)
    x[1, 5] = NAN
    ids, weights = linear_route(x, router, 2)
    assert ids[1].tolist() == [0, 1] and weights[1].isnan().all()
    assert torch.equal(ids[::2], clean[0][::2]) and torch.equal(weights[::2], clean[1][::2])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.zeros(4)}, ValueError, r"input must be of shape \[T, H\]"),
        ({"router": torch.zeros(4, 8)}, ValueError, r"router must be of shape \[E, 4\]"),
        ({"router": torch.zeros(8, 4).half()}, TypeError, "router must be torch.float32"),
        ({"router_bias": torch.zeros(4)}, ValueError, r"router_bias must be of shape \[8\]"),
        ({"top_k": 9}, ValueError, "top_k must be from 1 to the 8 experts"),
    ],
)
def test_a_wrong_argument_of_linear_route_is_named(changes, error, message):
    with pytest.raises(error, match=f"linear_route: {message}"):
        linear_route(**{"input": torch.zeros(2, 4), "router": torch.zeros(8, 4), "top_k": 2} | changes)
