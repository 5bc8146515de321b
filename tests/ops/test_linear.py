"""`linear` is the operator of its weight's scheme, under its own name."""

import pytest
import torch
from support import DEFAULT_DISPATCH

import infiniops
from infiniops import linear, quantize_weight

OWN_OPERATORS = {
    "w8a8": ("linear_w8a8i8", lambda x, w, bias: infiniops.linear_w8a8i8(x, w.packed, w.scale, bias)),
    "fp8": ("linear_fp8", lambda x, w, bias: infiniops.linear_fp8(x, w.packed, w.scale, bias)),
    "fp8_block": ("linear_fp8", lambda x, w, bias: infiniops.linear_fp8(x, w.packed, w.scale, bias)),
    "w4a16": ("linear_w4", lambda x, w, bias: infiniops.linear_w4(x, w, bias)),
    "w4a8": ("linear_w4", lambda x, w, bias: infiniops.linear_w4(x, w, bias, activation="int8")),
}
EVERY_SCHEME = pytest.mark.parametrize("scheme", OWN_OPERATORS)


@DEFAULT_DISPATCH
@EVERY_SCHEME
@pytest.mark.parametrize("shape", [(130, 200), (8, 32), (0, 32), (8, 0)])
def test_it_gives_the_bits_of_the_schemes_own_operator(device, scheme, shape):
    (name, own), (n, k) = OWN_OPERATORS[scheme], shape
    weight, bias = quantize_weight(torch.randn(shape, device=device), scheme).prepack(), torch.randn(n, device=device)
    for _ in range(2):  # On a GPU, the second round runs cached plans.
        x, out = torch.randn(2, 3, k, device=device).half(), torch.empty(2, 3, n, device=device).half()
        assert torch.equal(linear(x, weight, bias), own(x, weight, bias))
        assert linear(x, weight, out=out) is out
        assert torch.equal(out, own(x, weight, None))
    assert infiniops.explain(linear, x, weight).startswith(f"{name} on ")


@DEFAULT_DISPATCH
def test_only_linear_reads_the_activations_from_the_weight(device):
    original, x = torch.randn(64, 128, device=device), torch.randn(3, 128, device=device).half()
    w4a16, w4a8 = (quantize_weight(original, scheme).prepack() for scheme in ("w4a16", "w4a8"))
    for _ in range(2):
        assert torch.equal(infiniops.linear_w4(x, w4a8), linear(x, w4a16))
        assert not torch.equal(linear(x, w4a8), linear(x, w4a16))


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", [*OWN_OPERATORS, "w8a16", "nvfp4"])
def test_it_compiles_whole_and_is_captured(device, scheme):
    torch.compiler.reset()
    weight = quantize_weight(torch.randn(130, 200, device=device), scheme).prepack()
    compiled = torch.compile(linear, fullgraph=True, dynamic=True, backend="aot_eager")
    graph = infiniops.capture(lambda x: linear(x, weight), torch.zeros(5, 200, device=device))
    for rows in (2, 5):
        x = torch.randn(rows, 200, device=device)
        assert torch.equal(compiled(x, weight), linear(x, weight))
    assert torch.equal(graph(x), linear(x, weight))


@EVERY_SCHEME
@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        ({"input": torch.ones(2, 31)}, ValueError, r"input must be of shape \[..., 32\]"),
        ({"input": torch.ones(2, 32).double()}, TypeError, "input must be torch.float16"),
        ({"input": torch.ones(2, 32, device="meta")}, ValueError, "weight must be on meta"),
        ({"weight": torch.ones(8, 32)}, TypeError, "weight must be a QuantizedWeight.*got Tensor"),
        ({"bias": torch.ones(7)}, ValueError, r"bias must be of shape \[8\]"),
        ({"out": torch.ones(2, 7)}, ValueError, r"out must be of shape \[2, 8\]"),
    ],
)
def test_errors_name_linear_and_the_argument(scheme, change, error, says):
    with pytest.raises(error, match=f"^linear: {says}"):
        linear(**{"input": torch.ones(2, 32), "weight": quantize_weight(torch.ones(8, 32), scheme)} | change)


@pytest.mark.parametrize("operator", [linear, infiniops.linear_w4])
def test_a_stack_of_experts_is_refused(operator):
    with pytest.raises(ValueError, match=rf"^{operator.__name__}: weight must be of shape \[N, K\].*got \[3, 8, 32\]"):
        operator(torch.ones(2, 32), quantize_weight(torch.ones(3, 8, 32), "w4a16"))
