"""`capture`, CUDA graphs, streams and `torch.compile`."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import COMPILED_TARGETS, DEFAULT_DISPATCH, FP8, GPU_TARGETS, on

import infiniops
from infiniops.nn import DecodeAttention, GroupedLinear, LinearFP8, LinearW4, LinearW8A8, PagedKVCache


def decoding_step(device):
    """Return a function of tokens [B, 128] and lengths [B] that chains every operator."""
    made = {"device": device, "dtype": torch.float16}
    up, down = LinearW4(128, 256, **made), LinearW8A8(256, 128, **made)
    blocked, sizes = LinearFP8(256, 256, **made, block_scales=True), torch.tensor([0, 1, 0], device=device)
    experts = GroupedLinear.from_float(torch.randn(3, 32, 128, device=device))
    attention = DecodeAttention(PagedKVCache(40, 64, 2, 64, **made))
    attention.cache.keys.normal_(), attention.cache.values.normal_()
    table = torch.arange(40, device=device)[:, None]
    codes, scale, _ = infiniops.quantize_int8(torch.randn(32, 128, device=device))
    fp8_codes, fp8_scale = infiniops.quantize_fp8(torch.randn(32, 128, device=device))

    def step(x, lengths):
        heads, pages = blocked(up(x)).view(-1, 4, 64), table[: len(x)]
        attention.cache.write(heads[:, :2], heads[:, 2:], attention.cache.slots(pages, lengths - 1))
        hidden = down(attention(heads, lengths, pages).flatten(1))
        q, q_scale, zero_point = infiniops.quantize_int8(hidden, symmetric=False)
        f, f_scale = infiniops.quantize_fp8(hidden)
        out = torch.empty(len(x), 32, dtype=torch.bfloat16, device=device)
        infiniops.scaled_mm(q, codes.T, q_scale, scale.T, zero_point_a=zero_point, out=out)
        return torch.cat(
            [out, infiniops.scaled_mm(f, fp8_codes.T, f_scale, fp8_scale.T), experts(hidden, sizes).bfloat16()]
        )

    return step


def step_inputs(batch, device):
    return torch.randn(batch, 128, device=device).half(), torch.randint(1, 65, (batch,), device=device)


@on(COMPILED_TARGETS)
def test_a_graph_follows_its_inputs_and_gives_the_eager_bits(device):
    step = decoding_step(device)
    graph = infiniops.capture(step, *step_inputs(3, device))
    for _ in range(20):
        inputs = step_inputs(3, device)
        assert torch.equal(graph(*inputs), step(*inputs))


@DEFAULT_DISPATCH
def test_a_graphs_outputs_are_overwritten_and_may_be_fed_back(device):
    one, two = torch.ones(1, device=device), torch.full((1,), 2.0, device=device)
    graph = infiniops.capture(lambda a, b: (b, a, a - b), one, one)
    first = graph(one, two)
    assert torch.cat(first).tolist() == [2, 1, -1]
    graph(*first[:2])
    assert torch.cat(first).tolist() == [1, 2, 1]


@DEFAULT_DISPATCH
def test_a_graph_refuses_other_inputs(device):
    x = torch.ones(2, device=device)
    with torch.inference_mode():
        graph = infiniops.capture(torch.mul, x, 2)
    assert graph(3 * x, 2).tolist() == [6, 6]
    assert x.tolist() == [1, 1]
    for inputs in ((x[:1], 2), (x.half(), 2), (x, 3)):
        with pytest.raises(ValueError, match="was recorded as"):
            graph(*inputs)
    with pytest.raises(TypeError, match="2 inputs, got 1"):
        graph(x)


@DEFAULT_DISPATCH
def test_compile_has_no_break_and_no_recompile(device):
    torch.compiler.reset()
    step = decoding_step(device)
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for batch, stance in ((33, "default"), (34, "fail_on_recompile"), (5, "fail_on_recompile")):
        inputs = step_inputs(batch, device)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), step(*inputs))


@DEFAULT_DISPATCH
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_writes_to_caches_that_are_views(device, dynamic):
    def write(x, kv, other_values, slots):
        infiniops.write_kv_cache(x, 2 * x, kv[0], kv[1], slots)
        infiniops.write_kv_cache(x, 3 * x, kv[2], other_values, slots)

    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, dynamic=dynamic)
    kv, other = torch.zeros(3, 7, 4, 5, 8, device=device), torch.zeros(2, 7, 4, 5, 8, device=device)
    x, slots = torch.ones(2, 5, 8, device=device), torch.tensor([-1, 6], device=device)
    compiled(x, kv, other[1], slots)
    caches = torch.cat([kv, other])
    assert caches[:, 1, 2].mean(dim=(1, 2)).tolist() == [1, 2, 1, 0, 3]
    assert caches.sum() == 7 * 40
    if device == "cpu":
        with pytest.raises(ValueError, match="slots must be below 28"):
            compiled(x, kv, other[1], slots + 22)


@DEFAULT_DISPATCH
def test_compile_gives_the_eager_bits_with_every_attention_option(device):
    per_head, table = torch.rand(4, device=device), torch.arange(18, device=device).view(9, 2)
    options = {"scale": np.float64(0.2), "window": np.int64(6), "softcap": 5, "sinks": per_head, "return_lse": True}

    def step(query, lengths, keys, values, scales):
        cache, tokens, pages = {"k_scale": scales[1], "v_scale": 0.03}, query[:, 0, :2], table[: len(query)]
        infiniops.write_kv_cache(tokens, -tokens, keys, values, 8 * pages[:, 0] + lengths - 1, **cache)
        out = torch.empty_like(query)
        _, lse = infiniops.attention_decode(
            query, keys, values, lengths, pages, **cache, **options, alibi_slopes=per_head, out=out
        )
        return out, lse, keys, values, scales

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    kv = (9 * torch.randn(2, 18, 8, 2, 16, device=device)).to(FP8)
    state = (*kv, torch.rand(2, 18, 8, 2, device=device).bfloat16())
    for batch, stance in ((5, "default"), (7, "fail_on_recompile")):
        inputs = torch.randn(batch, 3, 4, 16, device=device), torch.randint(1, 9, (batch,), device=device)
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs, *map(torch.clone, state))
        for result, expected in zip(results, step(*inputs, *map(torch.clone, state)), strict=True):
            assert torch.equal(result.double(), expected.double())


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_compile_attends_with_no_sequence_or_no_token(batch, tokens):
    attention = DecodeAttention(PagedKVCache(2, 8, 4, 16, kv_cache="int8"), window=1)

    def step(query, lengths):
        attention.cache.write(query.flatten(0, 1), query.flatten(0, 1), lengths[:0])
        return attention(query, lengths, return_lse=True)

    torch.compiler.reset()
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        out, lse = run(torch.ones(batch, tokens, 4, 16), torch.full((batch,), 5))
        assert (out.shape, lse.shape) == ((batch, tokens, 4, 16), (batch, tokens, 4))


def test_compile_accepts_an_input_that_requires_grad():
    layer, x = LinearW4(32, 8), torch.randn(2, 32, requires_grad=True)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(result, layer(x))
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


@on(GPU_TARGETS)
def test_threads_and_streams_give_the_bits_of_a_serial_run(device):
    backend = infiniops.runtime.dispatch.forced_backend()
    jobs = [(decoding_step(device), step_inputs(batch, device)) for batch in (1, 4)]
    expected = [step(*inputs) for step, inputs in jobs]
    torch.cuda.synchronize()

    def repeat(job, expected):
        with infiniops.use_backend(backend), torch.cuda.stream(torch.cuda.Stream()):
            return bool((torch.stack([job[0](*job[1]) for _ in range(100)]) == expected).all())

    assert list(ThreadPoolExecutor(2).map(repeat, jobs, expected)) == [True, True]


@on(GPU_TARGETS)
def test_serving_compiles_nothing_after_one_call_at_each_power_of_two(device):
    layers = [kind(256, 5000, device=device, dtype=torch.float16) for kind in (LinearW4, LinearW8A8)]
    x, cache = torch.ones(512, 256, device=device).half(), torch.ones(1, 16, 2, 64, device=device).half()
    codes = cache.to(FP8)

    def serve(m, width):
        table = torch.zeros(m, width, dtype=torch.int32, device=device)
        infiniops.attention_decode(x[:m].view(m, 4, 64), cache, cache, table.sum(dim=1) + 1, table)
        query = x[:m].view(m, 2, 2, 64)
        infiniops.attention_decode(query, codes, codes, table.sum(dim=1) + 1, table, window=40, return_lse=True)
        return [layer(x[:m]) for layer in layers]

    for power in range(10):
        serve(2**power, 2)
    with (
        patch("infiniops_backends.cupy.jit.kernel.build", side_effect=AssertionError("compiled")),
        patch("triton.knobs.runtime.jit_cache_hook", side_effect=AssertionError("compiled")),
    ):
        for m in range(1, 513):
            assert [len(result) for result in serve(m, m % 64 + 1)] == [m, m]


@pytest.mark.gpu
def test_graphs_that_are_gone_leave_no_memory_behind():
    x, weight, allocated = torch.ones(4, 512, device="cuda"), torch.ones(512, 512, device="cuda"), set()
    for _ in range(6):
        assert (infiniops.capture(lambda x: x @ weight, x)(x) == 512).all()
        allocated.add(torch.cuda.memory_allocated())
    assert len(allocated) == 1


@pytest.mark.gpu
def test_a_graph_that_draws_random_numbers_draws_new_ones():
    graph = infiniops.capture(torch.rand_like, x := torch.ones(64, device="cuda"))
    assert not torch.equal(graph(x).clone(), graph(x))


@pytest.mark.gpu
def test_other_threads_may_draw_free_memory_and_replay_during_a_capture():
    x = torch.ones(64, device="cuda")
    others = [infiniops.capture(torch.neg, x)]

    def meanwhile():
        total = others[0](x).sum().item() + torch.rand(2**24, device="cuda").floor().sum().item()
        others.clear()
        torch.cuda.empty_cache()
        return total

    def doubled(x):
        if torch.cuda.is_current_stream_capturing():
            assert ThreadPoolExecutor(1).submit(meanwhile).result() == -64
        return 2 * x

    assert (infiniops.capture(doubled, x)(3 * x) == 6).all()
    assert not others


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: infiniops.capture(torch.neg, x)])
def test_a_capture_that_fails_leaves_the_gpu_usable(fault):
    x, stream = torch.ones(64, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="captur"):
        infiniops.capture(fault, x)
    assert torch.cuda.current_stream() == stream
    assert (infiniops.capture(torch.neg, x)(torch.rand_like(x)) <= 0).all()
