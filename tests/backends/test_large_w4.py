"""4-bit GEMMs at a model's sizes. Tiles follow the sizes, and the conformance cases are too small for most."""

import pytest
import torch
from support import GPU_TARGETS, assert_rows_close, each_candidate, on

import infiniops
from infiniops import W4Weight


def random_weight(n, k, group_size=128, act_order=False):
    groups = 1 if group_size == -1 else -(-k // group_size)
    codes, zeros = torch.randint(16, (n, k), device="cuda"), torch.randint(16, (n, groups), device="cuda")
    scales = 0.01 * 2 ** torch.randn(n, groups, device="cuda")
    g_idx = torch.randperm(k, device="cuda") // group_size if act_order else None
    return W4Weight.from_codes(codes, scales, zeros, group_size=group_size, g_idx=g_idx).prepack()


def make_gemm(m, weight, dtype=torch.bfloat16, activation=None):
    """Return a function that runs the GEMM into an output full of NaN, and the exact result in float64."""
    n, k = weight.shape
    x, bias = torch.randn(m, k, device="cuda").to(dtype), torch.randn(n, device="cuda")
    q, scale, _ = infiniops.quantize_int8(x)
    exact = (q.double() * scale if activation else x.double()) @ weight.dequantize(torch.float64).T + bias
    return lambda: infiniops.linear_w4(x, weight, bias, x.new_full((m, n), torch.nan), activation=activation), exact


@on(GPU_TARGETS)
@pytest.mark.parametrize("activation", [None, "int8"])
@pytest.mark.parametrize("n", [4096, 6144, 10000, 14336, 28672])
def test_every_batch(device, n, activation):
    weight = random_weight(n, 4224)
    for m in (1, 2, 3, 7, 13, 30, 64, 100, 200, 1000):
        run, exact = make_gemm(m, weight, activation=activation)
        assert_rows_close(run(), exact)


@on(GPU_TARGETS)
@pytest.mark.parametrize("group_size", [16, 32, 48, 64, 256, 384, -1])
@pytest.mark.parametrize(("dtype", "activation"), [(torch.float16, None), (torch.bfloat16, "int8")])
def test_every_group_size_and_the_same_bits_every_time(device, group_size, dtype, activation):
    weight = random_weight(4601, 3420, group_size)
    for m in (16, 50, 2100):
        run, exact = make_gemm(m, weight, dtype, activation)
        first = run()
        assert_rows_close(first, exact)
        assert all(torch.equal(run(), first) for _ in range(10))


@on(GPU_TARGETS)
@pytest.mark.parametrize("activation", [None, "int8"])
@pytest.mark.parametrize(("m", "n"), [(2, 3000), (13, 5000), (60, 9000), (700, 4600)])
def test_every_tiling_that_the_tuner_may_choose(device, m, n, activation):
    run, exact = make_gemm(m, random_weight(n, 2320), activation=activation)
    for result in each_candidate(run):
        assert_rows_close(result, exact)


@on(GPU_TARGETS)
@pytest.mark.parametrize("k", [4096, 3420, 40000])
def test_act_order(device, k):
    weight = random_weight(4096, k, act_order=True)
    for m in (1, 3, 16, 100, 1030):
        run, exact = make_gemm(m, weight)
        assert_rows_close(run(), exact)


@on(GPU_TARGETS)
@pytest.mark.parametrize("m", [1, 300])
@pytest.mark.parametrize(("scale", "token"), [(4.5e-6, 64), (4200, 2**-10)])
def test_fp16_serves_every_scale_whose_weights_it_holds(device, m, scale, token):
    codes, zeros = torch.tensor([0, 15]).repeat(64, 64), torch.zeros(64, 1).int()
    weight = W4Weight.from_codes(codes, torch.full((64, 1), float(scale)), zeros, group_size=128).to(device).prepack()
    result = infiniops.linear_w4(torch.full((m, 128), token, device=device).half(), weight)
    assert ((result.double() / (64 * 15 * scale * token) - 1).abs() < 1.5e-3).all()


@on(GPU_TARGETS)
@pytest.mark.parametrize("activation", [None, "int8"])
def test_the_weight_is_never_expanded(device, activation):
    weight, x = random_weight(8192, 4096), torch.randn(1024, 4096, device=device).half()
    out = x.new_empty(1024, 8192)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    infiniops.linear_w4(x, weight, out=out, activation=activation)
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes
