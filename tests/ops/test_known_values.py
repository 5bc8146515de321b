"""Inputs that have broken other libraries, each with its right value, on every backend."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import COMPILED_TARGETS, CPU_TARGETS, FP8, GPU_TARGETS, on, target

import infiniops
from infiniops import W4Weight
from infiniops.conformance import check_case
from infiniops.device import Device, describe_device
from infiniops.nn import DecodeAttention, LinearFP8, LinearW4, LinearW8A8, PagedKVCache
from infiniops.runtime.dispatch import forced_backend


def gemm(a, b, **options):
    one = torch.ones(1, device=a.device)
    return infiniops.scaled_mm(a, b, one, one, out_dtype=torch.float32, **options)


def filled(shape, value, dtype, device):
    return torch.full(shape, value, device=device).to(dtype)


def test_k_is_no_multiple_of_a_tile(device):
    weight = W4Weight.from_codes(torch.full((8, 10944), 9), torch.full((8, 171), 2.0**-6), group_size=64).to(device)
    x = torch.ones(2, 10944, dtype=torch.float16, device=device)
    assert (infiniops.linear_w4(x, weight) == 171).all()
    assert (infiniops.linear_w4(x, weight.prepack()) == 171).all()


def test_a_mean_in_the_activations_cancels_no_digits(device):
    codes = torch.full((3, 4096), 11)
    codes[:, 5] = 10
    weight = W4Weight.from_codes(codes, torch.ones(3, 1), torch.full((3, 1), 11), group_size=-1).to(device).prepack()
    x = 100 * torch.rand(1, 4096, device=device)
    x[0, 5] = 1
    assert (infiniops.linear_w4(x, weight) == -1).all()


def test_k_is_no_multiple_of_16(device):
    ones = filled((5, 3420), 1, FP8, device)
    assert (gemm(ones, ones.T) == 3420).all()


@pytest.mark.parametrize("m", [0, 1, 8, 16, 17])
def test_tiny_and_empty_batches(device, m):
    result = gemm(filled((m, 64), 1, torch.int8, device), filled((64, 64), 1, torch.int8, device))
    assert result.shape == (m, 64)
    assert (result == 64).all()


@on(CPU_TARGETS)
@pytest.mark.parametrize("m", [1, 3, 5, 8352])
@pytest.mark.parametrize("blocks", [False, True])
def test_the_last_tile_of_rows(device, m, blocks):
    """test_large_gemms.py tests this on a GPU, with a weight of full size."""
    rows, weight = torch.arange(1.0, m + 1)[:, None], filled((24, 256), 1, FP8, device)
    scales = (rows.expand(m, 2), torch.ones(2, 1)) if blocks else (rows, torch.ones(1))
    result = infiniops.scaled_mm(filled((m, 256), 1, FP8, device), weight.T, *scales, out_dtype=torch.float32)
    assert (result == 256 * rows).all()


@pytest.mark.parametrize(
    ("code", "m", "k", "total"), [(127, 32, 32, 516128), (-128, 32, 32, 524288), (-128, 2, 2**18, 2**32)]
)
def test_int8_sums_neither_saturate_nor_overflow(device, code, m, k, total):
    a = filled((m, k), code, torch.int8, device)
    assert (gemm(a, a.T) == total).all()


@pytest.mark.parametrize("m", [1, 128])
def test_fp8_sums_keep_small_terms_beside_a_large_one(device, m):
    a = torch.ones(m, 16384, device=device)
    a[:, 0] = 256
    a = a.to(FP8)
    assert ((gemm(a, a[:16].T) - 81919).abs() <= 0.002 * 81919).all()


def test_every_fp8_byte_decodes_as_in_pytorch(device):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)[:, None]
    result = gemm(codes, filled((1, 1), 1, FP8, device))
    torch.testing.assert_close(result, codes.float(), rtol=0, atol=0, equal_nan=True)


@on(GPU_TARGETS)
def test_fp8_as_a_gpu_without_fp8_instructions_handles_it(device):
    """The kernels for sm_80, built for this GPU. Every fp16 number is encoded, and every fp8 byte decoded."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FP8)[:, None]
    lacking = replace(describe_device(x.device), name="without fp8")
    with (
        patch("infiniops.runtime.operator.describe_device", lambda device: lacking),
        patch.object(Device, "has_fp8", False),
        patch.object(Device, "has_wgmma", False),
    ):
        encoded = infiniops.quantize_fp8(x, torch.ones(1, device=device))[0]
        decoded = gemm(codes, filled((1, 1), 1, FP8, device))
        cache, one = codes.view(1, 1, 1, 256), torch.ones(1, dtype=torch.int32, device=device)
        attended = infiniops.attention_decode(x.new_zeros(1, 1, 256), torch.zeros_like(cache), cache, one)
        for seed in range(8):
            for operator in ("linear_fp8", "attention_decode", "write_kv_cache"):
                check_case(operator, seed, forced_backend(), device)
    torch.testing.assert_close(encoded.float(), x.clamp(-448, 448).to(FP8).float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(decoded, codes.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(attended.view(256, 1), codes.half(), rtol=0, atol=0, equal_nan=True)


def test_int8_zero_points_do_not_overflow(device):
    a, zero_point = filled((2, 2**17 - 128), -128, torch.int8, device), torch.tensor([128], device=device)
    assert (gemm(a, a.T, zero_point_a=zero_point) == 256 * 128 * a.shape[1]).all()


def grouped_gemm(a, weights, sizes):
    ones = torch.ones(weights.shape[:2], device=a.device)
    sizes = torch.tensor(sizes, device=a.device)
    return infiniops.grouped_scaled_mm(a, weights.mT, ones[0, :1], ones, sizes, out_dtype=torch.float32)


@pytest.mark.parametrize(("sizes", "rows"), [([0, 3, 0, 2], [256] * 3 + [512] * 2 + [0] * 3), ([0] * 4, [0] * 8)])
def test_empty_experts_and_spare_rows(device, sizes, rows):
    weights = torch.arange(1, 5, device=device)[:, None, None].expand(4, 16, 128).to(FP8)
    assert grouped_gemm(filled((8, 128), 1, FP8, device), weights, sizes).T.tolist() == [rows] * 16


@on(GPU_TARGETS)
def test_group_sizes_out_of_range_stay_inside_the_tensors(device):
    weights = torch.arange(1, 5, device=device)[:, None, None].expand(4, 16, 128).to(FP8)
    result = grouped_gemm(filled((4, 128), 1, FP8, device), weights, [-9, 1, 2**62, 2**62])
    assert result[:, 0].tolist() == [256, 384, 384, 384]


@on([target("cpu", "cpu"), *GPU_TARGETS])
def test_experts_past_2_to_the_31_elements(device):
    """On a CPU, only the expert that is touched takes memory. The reference would multiply by them all."""
    weights = torch.empty(64, 14336, 4096, dtype=torch.int8, device=device)
    weights[63] = 1
    assert (grouped_gemm(weights[63, :1], weights, [0] * 63 + [1]) == 4096).all()


@pytest.mark.parametrize(("code", "linear"), [(torch.int8, infiniops.linear_w8a8i8), (FP8, infiniops.linear_fp8)])
def test_a_row_of_zeros_gives_the_bias(device, code, linear):
    weight, scale, bias = filled((4, 64), 3, code, device), torch.ones(4), torch.full((4,), 0.5)
    result = linear(torch.zeros(2, 64, device=device), weight, scale.to(device), bias.to(device))
    assert (result == 0.5).all()


def test_quantizers_round_half_to_even_and_saturate(device):
    x = torch.tensor([0.5, 1.5, 2.5, -2.5, 17, 19, 1e9, -torch.inf], device=device)
    one = torch.ones(1, device=device)
    assert infiniops.quantize_int8(x, one)[0].tolist() == [0, 2, 2, -2, 17, 19, 127, -128]
    assert infiniops.quantize_fp8(x, one)[0].float().tolist() == [0.5, 1.5, 2.5, -2.5, 16, 20, 448, -448]


@on(GPU_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quantizers_round_as_a_division_does(device, dtype):
    """Every 16-bit number, over scales that put many of them on a tie."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = x.where(~x.isnan(), 0).expand(512, -1)
    largest = x[0, torch.randint(x.shape[1], (512, 1))].float().abs().clamp(1e-20, 1e20)
    steps = x.float() / (largest / 127)
    assert torch.equal(infiniops.quantize_int8(x, largest / 127)[0], steps.round().clamp(-128, 127).char())
    steps = x.float() / (largest / 448)
    assert torch.equal(infiniops.quantize_fp8(x, largest / 448)[0].float(), steps.clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize(("m", "k"), [(3, 33), (4, 4096), (16, 14336), (40, 1024)])
def test_a_nan_reaches_its_row_through_a_given_int8_scale(device, m, k):
    """An infinity saturates. On Hopper, the two ends of K fall to different blocks."""
    x, weight = filled((m, k), 1, torch.float16, device), filled((40, k), 1, torch.int8, device)
    x[0, 0] = x[-1, -1] = torch.nan
    x[1, 5], one = torch.inf, torch.ones(1, device=device)
    result = infiniops.linear_w8a8i8(x, weight, one, input_scale=one)
    expected = x.float().clamp(max=127).sum(dim=1, keepdim=True).half().expand_as(result)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "make_layer",
    [
        partial(LinearW8A8, static_input=True),
        partial(LinearFP8, static_input=True),
        partial(LinearFP8, block_scales=True),
        partial(LinearW4, activation="int8"),
        *(LinearW8A8, LinearFP8, LinearW4),
    ],
)
def test_a_nan_spoils_its_row_of_a_layer_and_no_other(device, make_layer):
    x = torch.randn(3, 256, device=device)
    x[1, 200] = torch.nan
    assert make_layer(256, 24, device=device)(x).isnan().sum(dim=1).tolist() == [0, 24, 0]


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_a_nan_passes_through_an_8_bit_cache(device, kv_cache):
    cache = PagedKVCache(3, 2, 1, 32, kv_cache=kv_cache, device=device)
    keys, values = torch.randn(2, 6, 1, 32, device=device)
    keys[0, 0, 7] = values[5, 0, 7] = torch.nan
    cache.write(keys, values, torch.arange(6, device=device))
    out = DecodeAttention(cache)(torch.randn(3, 1, 32, device=device), torch.full((3,), 2, device=device))
    assert out[:, 0, 7].isnan().tolist() == [True, False, True]


def test_expanded_operands(device):
    a, b = filled((1, 1), 2, torch.int8, device).expand(3, 40), filled((1, 5), 3, torch.int8, device).expand(40, 5)
    assert (gemm(a, b) == 240).all()


@on(COMPILED_TARGETS)
def test_autocast_changes_nothing(device):
    x, weight = torch.randn(40, 256, device=device), W4Weight.quantize(torch.randn(24, 256, device=device))
    expected = infiniops.linear_w4(x, weight)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert torch.equal(infiniops.linear_w4(x, weight), expected)


@on([target("cpu", "cpu")])
def test_serving_on_a_cpu_compiles_nothing_after_one_call_at_each_power_of_two(device):
    """test_graphs.py tests this on a GPU."""
    layers, x, cache = [LinearW4(64, 70), LinearW8A8(64, 70)], torch.ones(512, 64), torch.ones(1, 16, 2, 16)

    def serve(m, width):
        table = torch.zeros(m, width, dtype=torch.int32)
        infiniops.attention_decode(x[:m].view(m, 4, 16), cache, cache, table.sum(dim=1) + 1, table)
        return [layer(x[:m]) for layer in layers]

    for power in range(10):
        serve(2**power, 2)
    with patch("numba.core.dispatcher.Dispatcher.compile", side_effect=AssertionError("compiled")):
        for m in range(1, 513):
            assert [len(result) for result in serve(m, m % 64 + 1)] == [m, m]


@on(CPU_TARGETS)
def test_a_cpu_gives_the_same_bits_every_time(device):
    """test_serving.py tests this on a GPU."""
    layers, x = [kind(4096, 70) for kind in (LinearW4, LinearW8A8, LinearFP8)], torch.randn(3, 4096)
    cache, lengths = torch.randn(3, 512, 1, 32), torch.tensor([512, 5, 301])

    def run():
        attended = infiniops.attention_decode(x[:, :64].view(3, 2, 32), cache, cache, lengths)
        return torch.cat([attended.flatten(1), *(layer(x) for layer in layers)], dim=1)

    first = run()
    assert all(torch.equal(run(), first) for _ in range(100))


@on([target("cpu", "cpu"), *GPU_TARGETS])  # The reference's whole sums would take many times the result's 4 GB.
def test_gemm_past_2_to_the_31_elements(device):
    a, weight = filled((32769, 16), 1, torch.int8, device), filled((65536, 16), 1, torch.int8, device)
    one = torch.ones(1, device=device)
    result = infiniops.scaled_mm(a, weight.T, one, one)
    assert result.min() == result.max() == 16
