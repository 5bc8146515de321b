"""A call like an earlier one repeats its launches. It must be the call that the long way would have made."""

import pytest
import torch
from support import FP8
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import infiniops
from infiniops.backend import Implementation, Registry
from infiniops.backend.plan import Launch, show, the_long_way
from infiniops.runtime import plan_cache as shortcut


@pytest.fixture
def launcher(monkeypatch):
    """A launch on CPU tensors, and what it was launched with, the long way and the short."""
    monkeypatch.setattr(shortcut, "_on_current_gpu", lambda value: True)
    monkeypatch.setattr(shortcut, "_new_on_current_gpu", lambda *form: torch.empty_strided(*form[:2], dtype=form[2]))
    monkeypatch.setattr(shortcut, "_LOWEST_ADDRESS", 2**16)
    long, short = [], []

    def repeat(places, addresses):
        short.append([(place, addresses[tensor]) for place, tensor in places])

    def launch(first, *others):
        long.append(integers := [first.data_ptr(), len(first), *(each.data_ptr() for each in others)])
        show(Launch(integers, repeat))

    return launch, long, short


@pytest.fixture
def spy(launcher):
    launch, long, short = launcher

    @shortcut.with_shortcuts
    def operator(x, y, option=1, out=None):
        y, result = y.float(), torch.empty_like(x) if out is None else out
        launch(x, y, result)
        return result

    return operator, long, short


def test_a_like_call_is_the_same_launch_with_its_own_addresses(spy):
    operator, long, short = spy
    first, (x, y) = operator(torch.ones(4), torch.ones(4)), torch.ones(2, 4)
    second = operator(x, y)
    assert len(long) == 1
    assert short == [[(0, x.data_ptr()), (2, y.data_ptr()), (3, second.data_ptr())]]
    assert second.shape == first.shape and second.data_ptr() != first.data_ptr()


@pytest.mark.parametrize(
    "unlike",
    [
        lambda x: (torch.ones(5), x),
        lambda x: (torch.ones(8)[::2], x),
        lambda x: (torch.ones(5)[1:], x),
        lambda x: (torch.ones(4, dtype=torch.int32), x),
        lambda x: (torch.ones(4, requires_grad=True), x),
        lambda x: (torch.ones(4)._neg_view(), x),
        lambda x: (x, x),
        lambda x: (torch.ones(4), x, True),
        lambda x: (torch.ones(4), x, [1]),
    ],
)
def test_any_other_call_goes_the_long_way(spy, unlike):
    operator, long, short = spy
    operator(torch.ones(4), torch.ones(4), 1)
    operator(*(*unlike(torch.ones(4)), 1)[:3])
    assert (len(long), short) == (2, [])


@pytest.mark.parametrize(
    "watcher",
    [torch.profiler.profile, BaseTorchFunctionMode, lambda: FlopCounterMode(display=False), the_long_way],
)
def test_whoever_watches_sees_every_call(spy, watcher):
    operator, long, short = spy
    x, y = torch.ones(2, 4)
    operator(x, y)
    with watcher():
        operator(x, y)
    assert (len(long), short) == (2, [])


def test_a_default_device_is_no_obstacle_and_stays(spy):
    operator, long, short = spy
    x, y = torch.ones(2, 4)
    with torch.device("meta"):
        assert operator(x, y).is_cpu and operator(x, y).is_cpu and torch.ones(1).is_meta
        with BaseTorchFunctionMode():
            operator(x, y)
    assert (len(long), len(short)) == (2, 1)


@pytest.mark.parametrize("shown", [True, False])
def test_launches_are_repeated_with_a_new_tensor_between_them_if_it_was_shown(launcher, shown):
    launch, long, short = launcher

    @shortcut.with_shortcuts
    def operator(x, given):
        between, result = torch.empty(7), torch.empty(2, 3, dtype=torch.int8)
        show(*[between] * shown)
        launch(x, between)
        launch(between, result, given)
        return result.T, given, None

    operator(torch.ones(4), torch.ones(1))
    result, *rest = operator(x := torch.ones(4), given := torch.ones(1))
    assert (result.shape, result.stride(), result.dtype) == ((3, 2), (1, 3), torch.int8)
    assert rest[0] is given and rest[1] is None and given._version == 0
    assert (len(long), len(short)) == ((2, 2) if shown else (4, 0))
    if shown:
        between = short[0][1][1]
        assert short == [
            [(0, x.data_ptr()), (2, between)],
            [(0, between), (2, result.data_ptr()), (3, given.data_ptr())],
        ]
        assert between not in (x.data_ptr(), result.data_ptr())


@pytest.mark.parametrize("other", [torch.clone, torch.flatten])
def test_a_result_that_no_launch_filled_rules_the_shortcut_out(launcher, other):
    launch, _, short = launcher

    @shortcut.with_shortcuts
    def operator(x):
        launch(x, result := torch.empty(4))
        return result, other(x)

    for value in (1.0, 2.0):
        assert operator(torch.full((2, 2), value))[1].eq(value).all()
    assert short == []


def test_compiling_one_operator_does_not_count_against_the_others():
    torch.compiler.reset()
    x = torch.randn(2, 8)
    with torch._dynamo.config.patch(recompile_limit=1):
        for operator in (infiniops.quantize_int8, infiniops.quantize_fp8):
            assert torch.equal(torch.compile(operator, backend="eager", fullgraph=True)(x)[1], operator(x)[1])


def test_a_launch_on_a_copy_is_not_repeated(spy):
    operator, long, short = spy
    for _ in range(3):
        operator(torch.ones(4), torch.ones(4).half())
    assert (len(long), short) == (3, [])


def test_out_is_repeated_only_apart_from_the_operands(spy):
    operator, long, short = spy
    x, y, out, both = torch.ones(4), torch.ones(4), torch.ones(4), torch.ones(8)
    assert operator(x, y, out=out) is operator(x, y, out=out) is out
    assert (len(long), len(short), out._version) == (1, 1, 1)
    operator(both[:4], y, out=both[4:])
    assert len(long) == 2


def test_an_out_among_the_operands_does_not_spoil_later_calls(spy):
    operator, long, short = spy
    y, both = torch.ones(4), torch.ones(8)
    operator(both[:4], y, out=both[4:])
    for _ in range(2):
        operator(torch.ones(4), y, out=torch.ones(4))
    assert (len(long), len(short)) == (2, 1)


@pytest.mark.parametrize("shows_launches", [False, True])
def test_only_a_backend_that_asks_for_it_is_repeated(launcher, monkeypatch, shows_launches):
    """Another may call one that shows its launches, and then do work of its own."""
    launch, long, short = launcher
    run = Implementation(lambda call, operands, out: launch(operands.gate, operands.up, out))
    monkeypatch.setattr("infiniops.runtime.operator.choose", lambda call, forced: ("acme", run))
    monkeypatch.setattr(
        "infiniops.runtime.operator.load_backend", lambda *_: Registry({}, shows_launches=shows_launches)
    )
    operator = shortcut.with_shortcuts(infiniops.silu_mul.__wrapped__)
    for _ in range(2):
        operator(torch.ones(1, 4), torch.ones(1, 4))
    assert (len(long), len(short)) == ((1, 1) if shows_launches else (2, 0))


def _calls():
    def normal(*shape, dtype=torch.bfloat16):
        return (8 * torch.randn(*shape, device="cuda")).to(dtype)

    x, scales, lengths = normal(2, 2048), normal(64, dtype=torch.float32), torch.randint(1, 900, (2,), device="cuda")
    weight = infiniops.W4Weight.quantize(normal(64, 2048)).prepack()
    tokens, codes = normal(2, 2048, dtype=torch.int8), normal(64, 2048, dtype=torch.int8)
    many, order = normal(300, 2048), torch.randperm(2048, device="cuda") // 128
    shuffled = infiniops.W4Weight.from_codes(codes % 16, normal(64, 16), group_size=128, g_idx=order).prepack()
    sizes, angles = torch.tensor([0, 2], device="cuda"), normal(2, 2, 64)
    normal_heads = normal(3, 2, 2, 64)
    attention = (normal(2, 4, 64), *normal(2, 2, 900, 2, 64), lengths)
    return [
        lambda: infiniops.linear_w4(x, weight, scales),
        lambda: infiniops.linear_w4(x[None], weight, out=x.new_empty(1, 2, 64)),
        lambda: infiniops.linear_w4(x, weight, activation="int8"),
        lambda: infiniops.linear_w8a8i8(x, codes, scales),
        lambda: infiniops.linear_fp8(x, codes.to(FP8), scales.half()),
        lambda: infiniops.scaled_mm(tokens, codes.T, scales[:2], scales),
        lambda: infiniops.scaled_mm(tokens.repeat(40, 1), codes.T, scales[4], scales),
        lambda: infiniops.attention_decode(*attention),
        lambda: infiniops.attention_decode(*attention, sinks=scales[4:8], return_lse=True),
        lambda: infiniops.linear_w4(many, weight),
        lambda: infiniops.linear_w4(many, shuffled, activation="int8"),
        lambda: infiniops.linear_w8a8i8(many, codes[:63], scales[:63]),
        lambda: infiniops.linear_fp8(x, codes.to(FP8), scales[None, :16]),
        lambda: infiniops.grouped_scaled_mm(tokens, codes.view(2, 32, -1).mT, scales[:2], scales.view(2, 32), sizes),
        lambda: infiniops.quantize_int8(x[None], symmetric=False),
        lambda: infiniops.add_rms_norm(x, x.flip(0), many[0]),
        lambda: infiniops.add_rms_norm(x, None, many[0]),
        lambda: infiniops.silu_mul(*many.chunk(2, dim=1)),
        lambda: infiniops.rotate_and_cache(*normal_heads, *angles, *(cache.clone() for cache in attention[1:3]), sizes),
    ]


@pytest.mark.gpu
def test_operators_give_the_same_bits_either_way():
    rounds = [_calls() for _ in range(3)]
    for call in (call for calls in rounds for call in calls):
        with the_long_way():
            expected = call()
        torch.testing.assert_close(call(), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_shortcut_hides_nothing():
    x = torch.randn(1, 2048, device="cuda")
    weight = infiniops.W4Weight.quantize(torch.randn(64, 2048, device="cuda"))
    for _ in range(2):
        infiniops.linear_w4(x, weight)
    assert "cupy" in str(infiniops.explain(infiniops.linear_w4, x, weight))
    with infiniops.use_backend("cpu"), pytest.raises(RuntimeError, match="forced backend"):
        infiniops.linear_w4(x, weight)
    with pytest.raises(RuntimeError, match="inference only"):
        infiniops.linear_w4(x.requires_grad_(), weight).sum().backward()
