"""Hopper's skinny GEMM behind `linear`. The tests force it, as the rules leave some sizes to other kernels."""

import pytest
import torch
from random_weights import WEIGHT_ONLY, every_value, random_weight
from support import NEEDS_HOPPER, assert_rows_close, run_with

import infiniops

pytestmark = NEEDS_HOPPER


def skinny(x, weight, bias=None):
    def run():
        return infiniops.linear(x, weight, bias, x.new_full((len(x), weight.shape[0]), torch.nan))

    return run_with("SkinnyTiling", run)


def exact(x, weight):
    return x.double() @ weight.dequantize(torch.float64).T


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_one_hot_tokens_give_every_weight_exactly(scheme, dtype):
    plain, x = every_value(scheme).to("cuda"), torch.eye(128, device="cuda").to(dtype)
    result = torch.cat([skinny(tokens, plain.prepack()) for tokens in x.split(16)])
    torch.testing.assert_close(result, exact(x, plain).to(dtype), rtol=0, atol=2**-126, equal_nan=True)


@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("m", "n", "k", "group_size"),
    [(3, 77, 9280, 16), (16, 4090, 14336, 128), (9, 6001, 3520, 48), (7, 16400, 4160, -1), (13, 75001, 1856, 32)],
)
def test_partial_tiles_and_stages_and_the_same_bits_every_time(scheme, m, n, k, group_size):
    """The pipeline wraps around. The tokens are rows of a wider tensor, whose other columns hold NaN."""
    weight, bias = random_weight(scheme, n, k, "cuda", group_size), torch.randn(n, device="cuda") / 100
    x, packed = torch.full((16, k + 64), torch.nan, device="cuda").bfloat16()[:m, :k].normal_(), weight.prepack()
    first = skinny(x, packed, bias)
    assert_rows_close(first, exact(x, weight) + bias)
    assert all(torch.equal(skinny(x, packed, bias), first) for _ in range(10))


@pytest.mark.parametrize(("m", "n", "k", "group_size"), [(5, 4090, 9280, 128), (16, 28001, 4160, 16)])
def test_8_bit_codes(m, n, k, group_size):
    weight, x = random_weight("w8a16", n, k, "cuda", group_size), torch.randn(m, k, device="cuda").bfloat16()
    assert_rows_close(skinny(x, weight.prepack()), exact(x, weight))


@pytest.mark.parametrize("tiles_per_sm", range(1, 20))
def test_every_width_of_tile(tiles_per_sm):
    n = 16 * tiles_per_sm * torch.cuda.get_device_properties().multi_processor_count
    weight, x = random_weight("w4a16", n, 1088, "cuda"), torch.randn(12, 1088, device="cuda").half()
    assert_rows_close(skinny(x, weight.prepack()), exact(x, weight))


@pytest.mark.parametrize("k", [3072, 4096, 5120])
def test_every_batch_on_a_wide_weight(k):
    """A box of tokens has the batch's rows. Up to a K of 4096, a block loads them for its first tile alone."""
    weight, x = random_weight("w4a16", 20001, k, "cuda"), torch.randn(16, k, device="cuda").bfloat16()
    packed, expected = weight.prepack(), exact(x, weight)
    for m in range(1, 17):
        assert_rows_close(skinny(x[-m:], packed), expected[-m:])


@pytest.mark.parametrize("strides", [(0, 1), (1, 11), (257, 1), (2**28 + 256, 1)], ids=str)
def test_tokens_with_any_strides(strides):
    weight, pool = (
        random_weight("w4a16", 64, 256, "cuda"),
        torch.empty(11 * max(*strides, 256), device="cuda", dtype=torch.half),
    )
    x = pool.as_strided((11, 256), strides)
    x[: 11 if strides[0] else 1].normal_()
    assert_rows_close(skinny(x, weight.prepack()), exact(x, weight))
    del pool, x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_token(value):
    weight, x = random_weight("w4a16", 2048, 2048, "cuda").prepack(), torch.randn(11, 2048, device="cuda").bfloat16()
    expected, x[0, 700] = skinny(x, weight), value
    out = skinny(x, weight)
    assert not out[0].isfinite().any() and torch.equal(out[1:], expected[1:])
