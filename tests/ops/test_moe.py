"""`moe` against `linear`, its layouts and its argument checks. Its conformance cases cover sizes and strides."""

import pytest
import torch
from support import CPU_TARGETS, DEFAULT_DISPATCH, on, relative_error
from torch.nn.functional import silu

from infiniops import explain, linear, moe, quantize_weight, use_backend
from infiniops.backend import PLAIN
from infiniops.formats.schemes import FORMATS


def operands(scheme="w4a16", device="cpu", tokens=5, experts=3, hidden=160, inner=144):
    return {
        "input": torch.randn(tokens, hidden, device=device),
        "gate_up": quantize_weight(torch.randn(experts, 2 * inner, hidden, device=device) / 12, scheme),
        "down": quantize_weight(torch.randn(experts, hidden, inner, device=device) / 12, scheme),
        "expert_ids": torch.randint(max(experts, 1), (tokens, 2), device=device),
        "expert_weights": torch.rand(tokens, 2, device=device),
    }


@on(CPU_TARGETS)
@pytest.mark.parametrize("scheme", FORMATS)
def test_both_gemms_quantize_as_linear_does(device, scheme):
    x, gate_up, down, ids, weights = operands(scheme).values()
    expected = torch.zeros_like(x)
    with use_backend("reference"):
        for token, place in torch.ones_like(ids).nonzero().tolist():
            gate, up = linear(x[token], gate_up.expert(int(ids[token, place]))).chunk(2)
            expected[token] += weights[token, place] * linear(silu(gate) * up, down.expert(int(ids[token, place])))
    assert relative_error(moe(x, gate_up, down, ids, weights), expected) < 1e-3


@on(CPU_TARGETS)
def test_pairs_add_in_float32_in_the_order_of_top_k(device):
    given = operands(tokens=2) | {"expert_ids": torch.tensor([[2, 2, 0], [0, 2, 2]])}
    given |= {"input": torch.zeros(2, 160).bfloat16(), "down_bias": torch.ones(3, 160)}
    given["expert_weights"] = torch.tensor([[2.0**24, -(2.0**24), 1], [1, 2.0**24, -(2.0**24)]])
    assert moe(**given)[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("changes", [{}, {"expert_ids": torch.zeros(5, 0).int(), "expert_weights": torch.zeros(5, 0)}])
def test_no_experts_give_zeros(changes):
    out = torch.ones(5, 160)
    assert moe(**operands(experts=3 if changes else 0) | changes, out=out) is out
    assert not out.any()


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", FORMATS)
def test_prepacked_stacks_are_never_unpacked(device, scheme):
    given = operands(scheme, device)
    packed = {name: given[name].prepack() for name in ("gate_up", "down")}
    assert "needs a plain copy" not in explain(moe, **given | packed).split("chosen")[1].splitlines()[0]


def test_a_pair_in_two_layouts_is_brought_to_one():
    given = operands()
    packed = given["down"].prepack()
    assert packed.layout != PLAIN
    assert torch.equal(moe(**given | {"down": packed}), moe(**given))


@DEFAULT_DISPATCH
def test_it_compiles_with_a_dynamic_batch(device):
    compiled = torch.compile(lambda given: moe(**given), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        given = operands(device=device, tokens=tokens)
        assert torch.equal(compiled(given), moe(**given))


def stack(*shape, scheme="w4a16"):
    return quantize_weight(torch.zeros(shape), scheme)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.zeros(5, 15)}, ValueError, r"input must be of shape \[T, 16\]"),
        ({"input": torch.zeros(1, 5, 16)}, ValueError, r"input must be of shape \[T, 16\]"),
        ({"gate_up": torch.zeros(3, 16, 16)}, TypeError, "gate_up must be a QuantizedWeight"),
        ({"gate_up": stack(16, 16)}, ValueError, r"gate_up must be of shape \[E, 2I, H\]"),
        ({"gate_up": stack(3, 17, 16)}, ValueError, r"gate_up must be of shape \[E, 2I, H\]"),
        ({"down": stack(2, 16, 8)}, ValueError, r"down must be of shape \[3, 16, 8\]"),
        ({"down": stack(3, 16, 8, scheme="w4a8")}, ValueError, "down must be of the scheme w4a16 like gate_up"),
        ({"down": stack(3, 16, 8).to("meta")}, ValueError, "down must be on cpu"),
        ({"expert_ids": torch.zeros(5, 2)}, TypeError, "expert_ids must be torch.int32 or torch.int64"),
        ({"expert_ids": torch.zeros(4, 2).int()}, ValueError, r"expert_ids must be of shape \[5, top_k\]"),
        ({"expert_weights": torch.zeros(5, 1)}, ValueError, r"expert_weights must be of shape \[5, 2\]"),
        ({"gate_up_bias": torch.zeros(3, 8)}, ValueError, r"gate_up_bias must be of shape \[3, 16\]"),
        ({"down_bias": torch.zeros(16)}, ValueError, r"down_bias must be of shape \[3, 16\]"),
        ({"gating": "gelu"}, ValueError, "gating must be 'silu' or 'gelu_tanh' or 'gpt_oss'"),
        ({"out": torch.zeros(5, 16).half()}, TypeError, "out must be torch.float32"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=f"moe: {message}"):
        moe(**operands(hidden=16, inner=8) | changes)
