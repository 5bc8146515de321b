"""The fused first GEMM of a block: known values, its checks, and the separate operators that it must equal."""

import pytest
import torch
from random_weights import WEIGHT_ONLY
from support import DEFAULT_DISPATCH, relative_error

import infiniops
from infiniops import add_rms_norm, add_rms_norm_linear, quantize_weight, silu_mul


def operands(m, n, k, scheme, device, dtype=torch.bfloat16):
    residual, addend, norm_weight, bias = (
        torch.randn(size, device=device).to(dtype) for size in ((m, k), (m, k), k, n)
    )
    weight = torch.randn(n, k, device=device) / k**0.5
    return (
        residual,
        addend,
        norm_weight,
        quantize_weight(weight, scheme).prepack() if scheme else weight.to(dtype),
        bias,
    )


def unfused(residual, addend, norm_weight, weight, bias, gated):
    normed, total = add_rms_norm(residual, addend, norm_weight)
    out = (torch.nn.functional.linear if isinstance(weight, torch.Tensor) else infiniops.linear)(normed, weight, bias)
    return silu_mul(*out.chunk(2, dim=-1)) if gated else out, total


@DEFAULT_DISPATCH
def test_values_that_can_be_followed_by_hand(device):
    """The total is 4 and its norm 3 everywhere. The gate is then 384, where SiLU changes nothing, and up is -24."""
    ones, weight = torch.ones(1, 1, 128, device=device).half(), torch.ones(32, 128, device=device).half()
    weight[16:] /= -16
    out, total = add_rms_norm_linear(ones, 3 * ones, 3 * ones[0, 0], weight, eps=0, gated=True)
    assert out.tolist() == [[[384 * -24] * 16]] and torch.equal(total, 4 * ones)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8", "fp8", None, *WEIGHT_ONLY])
@pytest.mark.parametrize(
    ("m", "n", "k", "gated"),
    [(1, 28672, 4096, True), (2, 4608, 3584, False), (3, 9600, 5120, True), (1, 9600, 896, True)],
)
def test_a_models_sizes_give_what_the_separate_operators_do(scheme, m, n, k, gated):
    """Here each block of the GEMV has several tiles, and its pipeline wraps around."""
    arguments = operands(m, n, k, scheme, "cuda")
    (out, total), (expected, expected_total) = add_rms_norm_linear(*arguments, gated=gated), unfused(*arguments, gated)
    assert torch.equal(total, expected_total)
    assert relative_error(out, expected) < 0.002
    assert all(torch.equal(out, add_rms_norm_linear(*arguments, gated=gated)[0]) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "w8a16", "nvfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(5, 14336, 3584), (13, 28672, 4096), (7, 28672, 4096), (16, 4576, 1088)])
def test_the_gate_of_a_wide_weight_for_more_tokens(scheme, m, n, k):
    """A separate GEMM may round the weights, so the halves come from float64. The second call reuses a plan."""
    add_rms_norm_linear(*operands(m, n, k, scheme, "cuda"), gated=True)
    *_, weight, bias = arguments = operands(m, n, k, scheme, "cuda")
    (out, total), (normed, expected_total) = add_rms_norm_linear(*arguments, gated=True), add_rms_norm(*arguments[:3])
    halves = (normed.double() @ weight.dequantize(torch.float64).T + bias).to(out.dtype).chunk(2, dim=1)
    assert torch.equal(total, expected_total)
    assert relative_error(out, silu_mul(*halves)) < 0.002


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k", "gated"), [(5, 1088, True), (13, 4096, False)])
def test_a_16_bit_head_for_more_tokens(m, k, gated):
    arguments = operands(m, 40000, k, None, "cuda")
    (out, total), (expected, expected_total) = add_rms_norm_linear(*arguments, gated=gated), unfused(*arguments, gated)
    assert torch.equal(total, expected_total)
    assert relative_error(out, expected) < 0.002


@DEFAULT_DISPATCH
@pytest.mark.parametrize("scheme", ["w4a16", None])
def test_one_compiled_graph_serves_batches_that_are_fused_and_that_are_not(device, scheme):
    compiled = torch.compile(add_rms_norm_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (9, 2):
        arguments = operands(m, 64, 256, scheme, device)
        assert all(map(torch.equal, compiled(*arguments, gated=True), add_rms_norm_linear(*arguments, gated=True)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"addend": None}, TypeError, "addend must be"),
        ({"norm_weight": torch.ones(3)}, ValueError, r"norm_weight must be of shape \[4\]"),
        ({"weight": [[1.0]]}, TypeError, "weight must be a QuantizedWeight or a tensor"),
        ({"weight": torch.ones(3, 4).half()}, TypeError, "weight must be torch.float32"),
        ({"weight": quantize_weight(torch.ones(2, 3, 4), "w8a8")}, ValueError, r"weight must be of shape \[N, 4\]"),
        ({"bias": torch.ones(3).half()}, TypeError, "bias must be torch.float32"),
        ({"gated": True}, ValueError, "weight must be of an even number of rows"),
        ({"gated": "silu"}, TypeError, "gated must be True or False"),
        ({"eps": -1}, ValueError, "eps must be finite"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    x = torch.ones(2, 4)
    with pytest.raises(error, match=f"add_rms_norm_linear: {message}"):
        add_rms_norm_linear(**{"residual": x, "addend": x, "norm_weight": x[0], "weight": torch.ones(3, 4)} | change)
