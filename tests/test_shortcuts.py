"""A call like an earlier one repeats its launch. It must be the call that the long way would have made."""

import pytest
import torch
from support import FP8
from torch.utils.flop_counter import FlopCounterMode

import infiniops
from infiniops.launches import Launch, launches, the_long_way
from infiniops.ops import shortcut


@pytest.fixture
def spy(monkeypatch):
    """An operator of one launch on CPU tensors, and what it was launched with, the long way and the short."""
    monkeypatch.setattr(shortcut, "_on_current_gpu", lambda value: True)
    monkeypatch.setattr(shortcut, "_LOWEST_ADDRESS", 2**16)
    long, short = [], []

    @shortcut.with_shortcuts
    def operator(x, y, option=1, out=None):
        y, result = y.float(), torch.empty_like(x) if out is None else out
        long.append(integers := [x.data_ptr(), len(x), y.data_ptr(), result.data_ptr()])
        if launches.get() is not None:
            launches.get().append(Launch(integers, short.append))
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
    [torch.profiler.profile, lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False), the_long_way],
)
def test_whoever_watches_sees_every_call(spy, watcher):
    operator, long, short = spy
    x, y = torch.ones(2, 4)
    operator(x, y)
    with watcher():
        operator(x, y)
    assert (len(long), short) == (2, [])


def test_a_launch_on_a_temporary_is_not_repeated(spy):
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


def _calls():
    def normal(*shape, dtype=torch.bfloat16):
        return (8 * torch.randn(*shape, device="cuda")).to(dtype)

    x, scales, lengths = normal(2, 2048), normal(64, dtype=torch.float32), torch.randint(1, 900, (2,), device="cuda")
    weight = infiniops.W4Weight.quantize(normal(64, 2048)).prepack()
    tokens, codes = normal(2, 2048, dtype=torch.int8), normal(64, 2048, dtype=torch.int8)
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
