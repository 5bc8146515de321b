"""The GPU kernels of `linear` for the weight-only formats: every code and scale, and every kind of tiling."""

import pytest
import torch
from random_weights import WEIGHT_ONLY, every_value, random_weight
from support import GPU_TARGETS, assert_rows_close, on

import infiniops
from infiniops.backend.tuning import trial

pytestmark = on(GPU_TARGETS)
EVERY_SCHEME = pytest.mark.parametrize("scheme", WEIGHT_ONLY)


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
