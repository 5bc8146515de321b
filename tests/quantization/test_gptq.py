"""The solver, on single matrices."""

import pytest
import torch

from infiniops import QuantizationConfig, quantize_weight
from infiniops.formats.fp4 import decode_e2m1, encode_e2m1
from infiniops.quantization.calibration import gptq
from infiniops.quantization.calibration.grids import GRIDS, FP4Grid
from infiniops.quantization.calibration.hessians import Hessian

CONFIGS = [
    QuantizationConfig("w4a16"),
    QuantizationConfig("w4a8", 32, symmetric=True),
    QuantizationConfig("w4a16", -1),
    QuantizationConfig("mxfp4"),
    QuantizationConfig("nvfp4"),
]
EVERY_CONFIG = pytest.mark.parametrize("config", CONFIGS, ids=lambda each: f"{each.scheme}-{each.group_size}")
N, K = 24, 151


def problem(matrix, inputs, config):
    (hessian := Hessian(K, inputs.device)).add_weighted(inputs)
    return gptq.Problem([matrix], quantize_weight(matrix, config), gptq.factorize(hessian))


def correlated(tokens):
    mixing = torch.randn(K, K, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -2, K)[:, None]
    return torch.randn(tokens, K) @ mixing


def error(weight, matrix, inputs):
    return float(((weight.dequantize() - matrix).double() @ inputs.double().mT).norm())


def test_the_hessian_is_the_inputs_gram_matrix():
    (hessian := Hessian(300, torch.device("cpu"))).add(inputs := torch.randn(2, 50, 300).bfloat16())
    rows = inputs.flatten(0, 1).float()
    torch.testing.assert_close(hessian.take(), rows.T @ rows, atol=1e-4, rtol=1e-5)


def test_tokens_are_weighted_by_position_and_norm():
    norms = torch.tensor([3.0, 0, 0.125, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 4, 16, 100])
    (hessian := Hessian(16, torch.device("cpu"))).add_weighted(norms.diag()[None])
    expected = torch.tensor([3 * 2**0.5, 0, 0.5, *[2] * 12, 100])
    torch.testing.assert_close(hessian.take(), expected.square().diag())
    assert hessian.tokens == 16


def test_an_attention_sink_is_fitted_closely_at_little_cost_to_other_tokens():
    matrix, (inputs, held_out) = torch.randn(256, K), correlated(2 * 8 * 128).view(2, 8, 128, K)
    inputs[:, 0] = sink = 3 * correlated(1)
    weighted, flat = (gptq.solve([problem(matrix, x, CONFIGS[0])], CONFIGS[0])[0] for x in (inputs, inputs.view(-1, K)))
    assert error(weighted, matrix, sink) < 0.5 * error(flat, matrix, sink)
    assert error(weighted, matrix, held_out) < 1.1 * error(flat, matrix, held_out)


def test_the_columns_are_rounded_as_by_the_inverse_hessian():
    """GPTQ as published, on the same grid and damped Hessian."""
    matrix, config = torch.randn(N, K), CONFIGS[0]
    _, rounded, factor = problem(matrix, correlated(999), config)
    steps = gptq._round_columns([matrix], [GRIDS["w4a16"](rounded, False)], [factor])[0]
    inverse, left = torch.cholesky_inverse(factor.lower.double()), matrix[:, factor.order].double()
    for j in reversed(range(K)):
        scale, zero = (each[:, factor.order[j] // 128].double() for each in (rounded.scales, rounded.zeros))
        expected = ((left[:, j] / scale).round() + zero).clamp(0, 15) - zero
        assert torch.equal(steps[j].double(), expected)
        left -= torch.outer(left[:, j] - expected * scale, inverse[j] / inverse[j, j])
        inverse -= torch.outer(inverse[j], inverse[j] / inverse[j, j])


def test_snapping_is_the_formats_rounding():
    values = torch.arange(-64, 65) / 8
    assert torch.equal(FP4Grid.snap(values.clone(), None), decode_e2m1(encode_e2m1(values), torch.float32))


@EVERY_CONFIG
def test_the_result_keeps_the_format_and_has_less_error(config):
    each, held_out = problem(matrix := torch.randn(N, K), correlated(2000), config), correlated(500)
    (solved,) = gptq.solve([each], config)
    assert type(solved) is type(each.rounded)
    assert (solved.settings, solved.tensors.keys()) == (each.rounded.settings, each.rounded.tensors.keys())
    assert not config.symmetric or solved.is_symmetric()
    assert error(solved, matrix, held_out) < 0.75 * error(each.rounded, matrix, held_out)


@EVERY_CONFIG
@pytest.mark.parametrize("kind", ["dead", "repeated", "massive", "massive later", "only first", "tiny"])
def test_a_singular_hessian_is_no_worse_than_rounding(config, kind):
    inputs, matrix = correlated(300), torch.randn(N, K)
    matrix[0], matrix[1, :128] = 0, 0
    if kind == "dead":
        inputs[:, 10:] = 0
    elif kind.startswith("massive"):
        inputs[0 if kind == "massive" else 5, :40] = 1e7
    elif kind == "only first":
        inputs[1:] = 0
    else:
        inputs = inputs[:1].repeat(5000, 1) * (1e-21 if kind == "tiny" else 1)
    (solved,) = gptq.solve([each := problem(matrix, inputs[None], config)], config)
    assert not solved.dequantize()[0].any()
    assert error(solved, matrix, inputs) <= error(each.rounded, matrix, inputs)


@pytest.mark.parametrize("tokens", [1, 4, 40, 150])
def test_few_tokens_do_no_harm_on_others(tokens):
    each, held_out = problem(matrix := torch.randn(256, K), correlated(tokens), CONFIGS[0]), correlated(500)
    assert error(gptq.solve([each], CONFIGS[0])[0], matrix, held_out) <= error(each.rounded, matrix, held_out)


def test_inputs_of_zeros_leave_the_rounding():
    assert problem(torch.randn(N, K), torch.zeros(9, K), CONFIGS[0]).factor is None


@EVERY_CONFIG
def test_batches_and_chunks_change_nothing(config, monkeypatch):
    problems = [problem(torch.randn(N, K), correlated(200), config) for _ in range(2)]
    alone = [gptq.solve([each], config)[0] for each in problems]
    monkeypatch.setattr(gptq, "MOST_WEIGHTS", 2 * K * 13)
    for together, expected in zip(gptq.solve(problems, config), alone, strict=True):
        torch.testing.assert_close(together.dequantize(), expected.dequantize())
