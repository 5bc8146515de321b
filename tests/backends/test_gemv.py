"""Hopper's persistent GEMV behind `linear`. The tests force it, as the rules leave small weights to the GEMMs."""

import pytest
import torch
from random_weights import WEIGHT_ONLY, every_value, random_weight
from support import NEEDS_HOPPER, assert_rows_close, relative_error, run_with

import infiniops
from infiniops import QuantizationConfig, quantize_weight

pytestmark = NEEDS_HOPPER
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def gemv(x, weight, bias=None, candidate=0):
    def run():
        return infiniops.linear(x, weight, bias, x.new_full((len(x), weight.shape[0]), torch.nan))

    return run_with("GemvTiling", run, candidate)


def exact(x, weight):
    return x.double() @ weight.dequantize(torch.float64).T


@DTYPES
@pytest.mark.parametrize("m", [2, 16])
@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_one_hot_tokens_give_every_weight_exactly(scheme, m, dtype):
    plain, x = every_value(scheme).to("cuda"), torch.eye(128, device="cuda").to(dtype)
    result = torch.cat([gemv(tokens, plain.prepack()) for tokens in x.split(m)])
    torch.testing.assert_close(result, exact(x, plain).to(dtype), rtol=0, atol=2**-126, equal_nan=True)


@pytest.mark.parametrize("scheme", ["w4a16", *WEIGHT_ONLY])
@pytest.mark.parametrize(
    ("m", "n", "k", "group_size"),
    [(1, 9600, 14336, 128), (2, 4816, 2176, 48), (3, 48, 16384, 16), (7, 9600, 8192, 16), (13, 14352, 3584, -1)],
)
def test_a_models_sizes_and_the_same_bits_every_time(scheme, m, n, k, group_size):
    """The tokens are rows of a wider tensor. Groups of 16 make the largest stages, here beside the most tokens."""
    weight, bias = random_weight(scheme, n, k, "cuda", group_size), torch.randn(n, device="cuda") / 100
    x, packed = torch.randn(m, k + 8, device="cuda").bfloat16()[:, :k], weight.prepack()
    first = gemv(x, packed, bias)
    assert_rows_close(first, exact(x, weight) + bias)
    assert all(torch.equal(gemv(x, packed, bias), first) for _ in range(10))
    assert torch.equal(gemv(x, packed, bias, candidate=1), first)  # The tuner's other choice only orders the loads.


def test_tokens_that_are_further_apart_than_32_bits_reach():
    """The conformance cases with such strides have weights that are too small for these kernels."""
    pool = torch.empty(9 * 2**28 + 2048, dtype=torch.bfloat16, device="cuda")
    for scheme, m in [("w4a16", 2), ("nvfp4", 2), ("w8a16", 2), ("w4a16", 13)]:
        weight, x = random_weight(scheme, 2048, 2048, "cuda"), pool.as_strided((m, 2048), (9 * 2**28 // (m - 1), 1))
        x.copy_(torch.randn(m, 2048, device="cuda"))
        assert_rows_close(gemv(x, weight.prepack()), exact(x, weight))
    del pool, x
    torch.cuda.empty_cache()


@DTYPES
@pytest.mark.parametrize(("m", "k", "group_size"), [(1, 4096, 128), (2, 14336, 16), (1, 28672, 96), (2, 2176, -1)])
def test_an_outlier_leaves_the_other_activations_their_precision(m, k, group_size, dtype):
    """For 4-bit integers, neighbouring columns get one exponent. The outliers' weights are zeros, so the rest count."""
    floats, x = torch.randn(4800, k, device="cuda") / k**0.5, torch.randn(m, k, device="cuda")
    floats[:, ::100], x[:, ::100] = 0, 1000
    weight, x = quantize_weight(floats, QuantizationConfig("w4a16", group_size, symmetric=False)), x.to(dtype)
    assert relative_error(gemv(x, weight.prepack()), exact(x, weight)) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4", "nvfp4"])
def test_tokens_from_both_ends_of_the_range_of_bf16(scheme):
    weight, x = random_weight(scheme, 2048, 2048, "cuda"), torch.randn(2, 2048, device="cuda")
    x = (x * torch.tensor([[1e-28], [1e34]], device="cuda")).bfloat16()
    for got, expected in zip(gemv(x, weight.prepack()), exact(x, weight), strict=True):
        assert relative_error(got, expected) < torch.finfo(x.dtype).eps / 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("scheme", "m"), [("w4a16", 2), ("mxfp4", 2), ("nvfp4", 2), ("w4a16", 11)])
def test_a_value_that_is_not_finite_stays_in_its_token(scheme, m, value):
    weight, x = random_weight(scheme, 2048, 2048, "cuda").prepack(), torch.randn(m, 2048, device="cuda").bfloat16()
    expected, x[0, 700] = gemv(x, weight), value
    out = gemv(x, weight)
    assert not out[0].isfinite().any() and torch.equal(out[1:], expected[1:])
