"""`route` and `moe` on a GPU: at the sizes of real models, under graphs, and in the scratch that they may take."""

from dataclasses import replace

import pytest
import torch
from support import on, relative_error, target
from torch.nn.functional import silu

import infiniops
from infiniops import linear_route, moe, route

pytestmark = on([target("nvidia", "cuda"), target(None, "cuda")])


def random_layer(device, scheme, experts, hidden, inner, act_order=False):
    def stack(n, k):
        weight = infiniops.quantize_weight(torch.randn(experts, n, k, device=device).div_(k**0.5), scheme)
        order = torch.rand(experts, k, device=device).argsort().int()
        return (replace(weight, order=order) if act_order else weight).prepack()

    return stack(2 * inner, hidden), stack(hidden, inner)


def random_tokens(device, tokens, experts, hidden, top_k):
    best, ids = torch.randn(tokens, experts, device=device).topk(top_k)
    return torch.randn(tokens, hidden, device=device).bfloat16(), ids.int(), best.softmax(dim=1)


def as_multiplied(x, scheme):
    """The float64 values that a scheme's GEMM multiplies, for an `x` whose width is a multiple of 128."""
    with infiniops.use_backend("reference"):
        if scheme == "fp8_block":
            q, scale = infiniops.quantize_fp8(x.bfloat16(), block=128)
            return q.double() * scale.repeat_interleave(128, dim=1)
        if scheme == "w4a8":
            q, scale, _ = infiniops.quantize_int8(x.bfloat16())
            return q.double() * scale
    return x.double()


def exact_moe(x, gate_up, down, ids, weights, gate_up_bias=None, down_bias=None, gating="silu"):
    exact, rows = torch.zeros_like(x, dtype=torch.float64), as_multiplied(x, down.scheme)
    for expert in ids[(ids >= 0) & (ids < down.shape[0])].unique().tolist():
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        both = rows[tokens] @ gate_up.expert(expert).dequantize(torch.float64).T
        gate, up = (both if gate_up_bias is None else both + gate_up_bias[expert]).chunk(2, dim=1)
        if gating == "gpt_oss":
            gated = gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
        else:
            gated = silu(gate) * up
        result = as_multiplied(gated, down.scheme) @ down.expert(expert).dequantize(torch.float64).T
        result = result if down_bias is None else result + down_bias[expert]
        exact.index_add_(0, tokens, weights[tokens, places, None] * result)
    return exact


def assert_close(result, exact, scheme):
    """Where the gated values are quantized, the last bit of one decides its code, which shows in a single token."""
    assert relative_error(result, exact) <= 0.01
    limit = 0.06 if scheme in ("fp8_block", "w4a8") else 0.03
    assert ((result - exact).norm(dim=1) <= limit * exact.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("scheme", "experts", "hidden", "inner", "top_k"),
    [("w4a16", 128, 2048, 768, 8), ("fp8_block", 128, 2048, 768, 8), ("mxfp4", 32, 2880, 2880, 4)],
)
def test_real_sizes_and_the_same_bits_every_time(device, scheme, experts, hidden, inner, top_k):
    layer, options = random_layer(device, scheme, experts, hidden, inner), {}
    if scheme == "mxfp4":
        first, second = (torch.randn(experts, n, device=device).bfloat16() for n in (2 * inner, hidden))
        options = {"gate_up_bias": first, "down_bias": second, "gating": "gpt_oss"}
    for tokens in (1, 16, 64, 256, 4096):
        x, ids, weights = random_tokens(device, tokens, experts, hidden, top_k)
        result = moe(x, *layer, ids, weights, **options, out=torch.full_like(x, torch.nan))
        assert_close(result, exact_moe(x, *layer, ids, weights, **options), scheme)
        assert all(torch.equal(moe(x, *layer, ids, weights, **options), result) for _ in range(5))


@pytest.mark.parametrize(("scheme", "act_order"), [("w4a16", False), ("w4a8", True), ("fp8_block", False)])
@pytest.mark.parametrize("tokens", [3, 700])
def test_one_graph_serves_any_routing(device, scheme, act_order, tokens):
    layer = random_layer(device, scheme, 16, 256, 128, act_order)
    x, ids, weights = random_tokens(device, tokens, 16, 256, 4)
    graph = infiniops.capture(lambda x, ids, weights: moe(x, *layer, ids, weights), x, torch.zeros_like(ids), weights)
    for routing in (ids, torch.full_like(ids, 15), ids % 2, ids.where(ids != ids[:, :1], -1), ids.flip(0)):
        result = graph(x, routing, weights)
        assert_close(result, exact_moe(x, *layer, routing, weights), scheme)
        assert torch.equal(result, moe(x, *layer, routing, weights))
    assert not graph(x, ids + 16, weights).any()


@pytest.mark.parametrize("tokens", [16, 1024])
def test_scratch_follows_the_pairs_and_not_the_experts(device, tokens):
    """The bound is a float32 row of each GEMM's results for each pair. A padded tile for each expert exceeds it."""
    layer, (x, ids, weights) = random_layer(device, "w4a16", 256, 512, 256), random_tokens(device, tokens, 256, 512, 4)
    out = moe(x, *layer, ids, weights)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    moe(x, *layer, ids, weights, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 4 * ids.numel() * (512 + 2 * 256) + 2**20


def test_a_graph_of_deepseeks_router_agrees_with_the_reference(device):
    """Two scores within float32's rounding may rank either way, which happens to few tokens."""
    bias = 0.1 * torch.randn(256, device=device)

    def choose(logits):
        return route(logits, 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5)

    logits = torch.randn(4096, 256, device=device)
    ids, weights = infiniops.capture(choose, torch.zeros_like(logits))(logits)
    with infiniops.use_backend("reference"):
        expected_ids, expected_weights = choose(logits)
    same = (ids == expected_ids).all(dim=1)
    assert same.sum() >= 4090
    torch.testing.assert_close(weights[same], expected_weights[same], rtol=1e-5, atol=0)


@pytest.mark.parametrize(("experts", "hidden"), [(32, 2880), (128, 2048), (256, 7168), (512, 2048)])
def test_a_graph_of_linear_route_follows_its_operands(device, experts, hidden):
    """Small integers make the logits exact. The router is written just before it is read."""

    def choose(x, router):
        return linear_route(x, router.neg(), 8, router_bias=bias)

    bias = torch.randint(-8, 9, (experts,), device=device).bfloat16()
    for tokens in (1, 9, 200, 1000):
        x, router = (torch.randint(-1, 2, (rows, hidden), device=device).bfloat16() / 4 for rows in (tokens, experts))
        result = infiniops.capture(choose, torch.zeros_like(x), torch.zeros_like(router))(x, router)
        expected = route((bias.double() - x.double() @ router.double().T).bfloat16(), 8)
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=0)
