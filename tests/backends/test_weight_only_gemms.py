"""The GPU kernels of `linear` for the weight-only formats: every code and scale, and every kind of tiling."""

import pytest
import torch
from random_weights import WEIGHT_ONLY, random_weight
from support import FP8, GPU_TARGETS, assert_rows_close, on

import infiniops
from infiniops.backend.tuning import trial
from infiniops.formats.fp4 import MXFP4Weight, NVFP4Weight
from infiniops.formats.nibbles import pack_pairs
from infiniops.formats.w8 import FP8A16Weight, W8Weight

pytestmark = on(GPU_TARGETS)
EVERY_SCHEME = pytest.mark.parametrize("scheme", WEIGHT_ONLY)


def every_value(scheme):
    """A [256, 128] weight with every code and scale byte. Its float scales are powers of two, so nothing is rounded."""
    row, column = torch.arange(256)[:, None], torch.arange(128)
    powers, shape = 2.0 ** (row % 32 - 24), (256, 128)
    if scheme == "w8a16":
        return W8Weight.from_codes((7 * row + 2 * column) % 256, powers, row, group_size=128)
    if scheme == "fp8a16":
        codes = (row + column) % 127 + 128 * (row % 2)
        codes[range(8), range(0, 72, 9)] = torch.tensor([0x7F, 0xFF]).repeat(4)
        return FP8A16Weight(codes.byte().view(FP8), powers[:, 0], shape)
    codes = pack_pairs((row + column + column // 16) % 16)
    if scheme == "nvfp4":
        return NVFP4Weight(codes, (row + 5 * column[:8]).byte().view(FP8), powers[:, 0], shape)
    scales = (row - (row + column[:4]) % 4 * 11).clamp(min=0)
    codes[253:255] &= 0x99  # Under the two largest scales, larger codes would overflow float32.
    for zeros in range(100, 140, 3):  # A block of zeros may have any scale, even NaN.
        codes[zeros].view(4, 16)[zeros % 4] &= 0x88
        scales[zeros, zeros % 4] = zeros + 116
    return MXFP4Weight(codes, scales.byte(), shape)


@EVERY_SCHEME
@pytest.mark.parametrize(
    ("dtype", "m", "prepacked"),
    [
        *((dtype, m, True) for dtype in (torch.bfloat16, torch.float16) for m in (8, 128)),
        *((torch.float32, 8, prepacked) for prepacked in (False, True)),
    ],
    ids=str,
)
def test_one_hot_tokens_give_every_weight_exactly(device, scheme, dtype, m, prepacked):
    """With fp16, small and large tokens bring into range some weights that fp16 cannot hold."""
    plain = every_value(scheme).to(device)
    weight = plain.prepack() if prepacked else plain
    for size in (1, 2**-14, 2**15) if dtype == torch.float16 else (1,):
        x = size * torch.eye(128, device=device)
        result = torch.cat([infiniops.linear(tokens, weight) for tokens in x.to(dtype).split(m)])
        exact = (x.double() @ plain.dequantize(torch.float64).T).to(dtype)
        torch.testing.assert_close(result, exact, rtol=0, atol=2**-126, equal_nan=True)


def make_gemm(x, weight):
    """Return a function that runs the GEMM into an output full of NaN, and the exact result in float64."""
    n = weight.shape[0]
    bias = torch.randn(n, device=x.device)
    exact = x.double() @ weight.dequantize(torch.float64).T + bias
    return lambda: infiniops.linear(x, weight, bias, x.new_full((len(x), n), torch.nan)), exact


@EVERY_SCHEME
@pytest.mark.parametrize(("m", "n"), [(1, 3001), (13, 3000), (700, 4600)])
def test_every_kind_of_tiling_and_the_same_bits_every_time(device, scheme, m, n):
    """The kinds are each frame with no cluster, with split-K, and for wgmma with multicast."""
    x = torch.randn(m, 2328, device=device).bfloat16()
    run, exact = make_gemm(x, random_weight(scheme, n, 2328, device).prepack())
    with trial(0) as found:
        run()
    kinds = {}
    for index, tiling in enumerate(found.candidates[: 1 if m == 1 else None]):
        kinds.setdefault(tuple(getattr(tiling, name, 0) for name in ("cluster", "splits", "multicast")), index)
    for index in kinds.values():
        with trial(index):
            first = run()
            assert_rows_close(first, exact)
            assert all(torch.equal(run(), first) for _ in range(3))


@EVERY_SCHEME
def test_a_plain_weight_of_odd_sizes_and_strided_tokens(device, scheme):
    x = torch.randn(1031, 21, device=device).half().T
    run, exact = make_gemm(x, random_weight(scheme, 77, 1031, device))
    assert_rows_close(run(), exact)


@pytest.mark.parametrize(("group_size", "act_order"), [(48, False), (-1, False), (32, True)])
def test_8_bit_groups_and_act_order(device, group_size, act_order):
    weight = random_weight("w8a16", 200, 1112, device, group_size, act_order).prepack()
    for m in (2, 100):
        run, exact = make_gemm(torch.randn(m, 1112, device=device).bfloat16(), weight)
        assert_rows_close(run(), exact)


@EVERY_SCHEME
def test_the_weight_is_never_expanded(device, scheme):
    weight, x = every_value(scheme).to(device).prepack(), torch.eye(8, 128, device=device).bfloat16()
    out = x.new_empty(8, 256)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    infiniops.linear(x, weight, out=out)
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes
