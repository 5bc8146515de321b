"""8-bit GEMMs at a model's sizes. Tiles follow the sizes, and the conformance cases are too small for most."""

import pytest
import torch
from support import FP8, GPU_TARGETS, assert_rows_close, each_candidate, on, target

import infiniops
from infiniops.formats.block_scales import count_blocks, spread

FORMS = ["int8", "int8_zero_point", "fp8", "fp8_exact", "fp8_block"]
CUPY = on([target("cupy", "cuda")])


def codes(form, *shape):
    return torch.randint(-127, 128, shape, device="cuda").float().to(torch.int8 if "int8" in form else FP8)


def scales(*shape):
    return 0.01 + 0.01 * torch.rand(shape, device="cuda")


def make_gemm(form, m, n, k, sizes=None, out_dtype=torch.bfloat16):
    """Return a function that runs the GEMM into an output full of NaN, and the exact result in float64."""
    groups = () if sizes is None else (len(sizes),)
    a, weights, options = codes(form, m, k), codes(form, *groups, n, k), {"fast_accum": form == "fp8"}
    tokens = a.double()
    if form == "int8_zero_point":
        options["zero_point_a"] = torch.randint(-128, 128, (m, 1), device="cuda")
        tokens -= options["zero_point_a"]
    if form == "fp8_block":
        scale_a, scale_b = scales(m, count_blocks(k)), scales(*groups, count_blocks(k), count_blocks(n))
        tokens, matrices = tokens * spread(scale_a, k), weights.double().mT * spread(scale_b, k, n)
    else:
        scale_a, scale_b = scales(m, 1), scales(*groups, n)
        tokens, matrices = tokens * scale_a, weights.double().mT * scale_b[..., None, :]
    if sizes is None:
        operator, last = infiniops.scaled_mm, 30 * torch.randn(n, device="cuda")
        exact = tokens @ matrices + last
    else:
        operator, last = infiniops.grouped_scaled_mm, torch.tensor(sizes, device="cuda")
        *parts, spare = tokens.split([*sizes, m - sum(sizes)])
        exact = torch.cat([*map(torch.mm, parts, matrices), spare.new_zeros(len(spare), n)])

    def run():
        out = torch.full((m, n), torch.nan, dtype=out_dtype, device="cuda")
        return operator(a, weights.mT, scale_a, scale_b, last, out_dtype=out_dtype, out=out, **options)

    return run, exact


@on(GPU_TARGETS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [4096, 6144, 8200, 28672])
def test_every_batch(device, form, n):
    for m in (1, 3, 5, 13, 30, 64, 100, 200, 1000):
        run, exact = make_gemm(form, m, n, 4224)
        assert_rows_close(run(), exact)


@on(GPU_TARGETS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("n", "k", "out_dtype"), [(1536, 4096, torch.half), (1537, 3420, torch.half), (1540, 144, torch.float)]
)
def test_the_last_tile_and_the_same_bits_every_time(device, form, n, k, out_dtype):
    run, exact = make_gemm(form, 8352, n, k, out_dtype=out_dtype)
    first = run()
    assert_rows_close(first, exact)
    assert all(torch.equal(run(), first) for _ in range(20))


@CUPY
@pytest.mark.parametrize("form", ["int8", "fp8_block"])
@pytest.mark.parametrize(("m", "n"), [(9, 5000), (60, 9000), (150, 2000), (700, 7000)])
def test_every_tiling_that_the_tuner_may_choose(device, form, m, n):
    run, exact = make_gemm(form, m, n, 2320)
    for result in each_candidate(run):
        assert_rows_close(result, exact)


@on(GPU_TARGETS)
@pytest.mark.parametrize("form", ["int8", "fp8", "fp8_block"])
@pytest.mark.parametrize(("groups", "most"), [(5, 900), (32, 90), (100, 12)])
def test_uneven_groups(device, form, groups, most):
    sizes = torch.randint(-most // 3, most, (groups,)).clamp(min=0).tolist()
    run, exact = make_gemm(form, sum(sizes) + 75, 3000, 1040, sizes)
    assert_rows_close(run(), exact)


@CUPY
def test_group_sizes_that_add_up_past_32_bits_are_cut_off_at_m(device):
    m, one = 2**27, torch.ones(1, device=device)
    a = torch.ones(m, 16, dtype=torch.int8, device=device)
    weights = torch.arange(1, 33, dtype=torch.int8, device=device)[:, None, None].repeat(1, 8, 16)
    result = infiniops.grouped_scaled_mm(a, weights.mT, one, one.expand(32, 8), torch.full((32,), m, device=device))
    assert (result.min(), result.max()) == (16, 16)
    del a, result
    torch.cuda.empty_cache()


@CUPY
@pytest.mark.parametrize("code", [torch.int8, FP8])
@pytest.mark.parametrize("m", [1, 3, 7, 13])
def test_a_linear_layer_is_its_quantizer_and_its_gemm(device, code, m):
    quantize, linear = (infiniops.quantize_fp8, infiniops.linear_fp8)
    if code == torch.int8:
        quantize, linear = (infiniops.quantize_int8, infiniops.linear_w8a8i8)
    for n, k in [(1000, 4112), (4000, 4112), (6144, 4096), (8192, 8192), (20000, 3584), (4096, 14336)]:
        x, weight = torch.randn(m, k, device=device), codes(str(code), n, k)
        scale, bias = scales(n), torch.randn(n, device=device)
        for given in (None, scales(1)):
            q, token_scale, *_ = quantize(x, given)
            exact = q.double() @ weight.double().T * token_scale * scale + bias
            result = linear(x, weight, scale, bias, input_scale=given)
            assert (result - exact).abs().max() <= 1e-3 * exact.std()


@on(GPU_TARGETS)
def test_expanded_operands(device):
    a, weight, one = codes("int8", 1, 512), codes("int8", 1, 512), torch.ones(1, device=device)
    result = infiniops.scaled_mm(a.expand(300, -1), weight.expand(700, -1).T, one, one, out_dtype=torch.float32)
    assert (result == a.double() @ weight.double().T).all()


@on(GPU_TARGETS)
@pytest.mark.parametrize("m", [2, 300])
def test_a_weight_that_the_previous_kernel_wrote(device, m):
    """With programmatic dependent launch a kernel starts before the previous one ends, and must wait to read."""
    x, one = torch.ones(m, 2048, device=device), torch.ones(1, device=device)
    weight = torch.ones(4096, 2048, device=device)

    def layer(weight):
        return infiniops.linear_w8a8i8(x, infiniops.quantize_int8(weight, one)[0], one, input_scale=one)

    graph = infiniops.capture(layer, weight)
    assert [graph(value * weight).unique().tolist() for value in range(1, 9)] == [[2048 * i] for i in range(1, 9)]


@on(GPU_TARGETS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(4096, 14336, 4096), (4096, 8192, 3420), (512, 28672, 3420), (1, 60000, 3421)]
)
def test_the_workspace_stays_under_64_mb(device, m, n, k):
    x, weight, scale = torch.randn(m, k, device=device).half(), codes("int8", n, k), scales(n)
    out = x.new_empty(m, n)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    infiniops.linear_w8a8i8(x, weight, scale, out=out)
    assert torch.cuda.max_memory_allocated() - before < m * k + 64e6


@CUPY
def test_quantizing_more_rows_than_a_grid_has_blocks(device):
    q, scale, _ = infiniops.quantize_int8(torch.full((1, 1), 254.0, device=device).expand(2**31 + 1, 1))
    assert (q.min(), q.max(), scale.min(), scale.max()) == (127, 127, 2, 2)
    del q, scale
    torch.cuda.empty_cache()


@CUPY
@pytest.mark.parametrize("k", [3417, 3418, 3420, 3416])
@pytest.mark.parametrize(
    "relayout",
    [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: x.repeat_interleave(2, -1)[..., 1::2]],
    ids=["rows", "columns", "spaced"],
)
def test_operands_that_are_copied_for_tma(device, k, relayout):
    a, weights, one = codes("int8", 300, k), codes("int8", 3, 200, k), torch.ones(1, device=device)
    sizes, options = torch.tensor([0, 0, 300], device=device), {"out_dtype": torch.float32}
    exact = (a.double() @ weights[2].double().T).float()
    for _ in range(2):  # The first call takes the slow path, and the second runs the cached plan.
        assert torch.equal(infiniops.scaled_mm(relayout(a), relayout(weights)[2].T, one, one, **options), exact)
        grouped = infiniops.grouped_scaled_mm(a, relayout(weights).mT, one, one.expand(3, 200), sizes, **options)
        assert torch.equal(grouped, exact)


@CUPY
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("m", "n"), [(3, 1000), (700, 1000), (300, 1001)])
def test_operands_too_large_to_copy_at_once(device, form, m, n, monkeypatch):
    monkeypatch.setattr("infiniops_backends.cupy.gemm.hopper.chunks._MOST_COPIED_BYTES", 600 * 777)
    run, exact = make_gemm(form, m, n, 777)
    for _ in range(2):
        assert_rows_close(run(), exact)
