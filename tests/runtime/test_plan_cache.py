"""A call like an earlier one runs its cached plan. That must make the launches that the slow path would have made."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support import FP8, GPU_TARGETS, H100, on
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import infiniops
from infiniops import quantize_int8, silu_mul
from infiniops.backend import Implementation, Plan
from infiniops.backend.plan import without_plan_cache
from infiniops.conformance import implements, make_case
from infiniops.conformance.plan_check import PlanOnCopies
from infiniops.runtime import plan_cache, planner
from infiniops.runtime.dispatch import Candidate
from infiniops.runtime.operator import OPERATORS
from infiniops_backends.cupy.jit.kernel import Kernel
from infiniops_backends.cupy.registry import REGISTRY as CUDA_REGISTRY


@pytest.fixture
def allocated(monkeypatch):
    """Lets CPU tensors into the plan cache. Gives each workspace that a cached plan allocates, until it frees it."""
    live, kept = {}, []

    def allocate(size, stream):
        kept.append(block := torch.empty(size, dtype=torch.uint8))
        live[block.data_ptr()] = size
        return block.data_ptr()

    monkeypatch.setattr(plan_cache, "_plans", {})
    monkeypatch.setattr(plan_cache, "_on_current_gpu", lambda value: True)
    monkeypatch.setattr(planner, "empty_on_current_gpu", lambda *form: torch.empty_strided(*form[:2], dtype=form[2]))
    monkeypatch.setattr(planner, "allocate_bytes", allocate)
    monkeypatch.setattr(planner, "current_gpu", int)
    monkeypatch.setattr(planner, "current_stream", int)
    monkeypatch.setattr(torch.cuda, "caching_allocator_delete", live.pop)
    return live


@pytest.fixture
def spy(allocated, monkeypatch):
    """A backend for every operator, which counts its plans and lists each launch's addresses."""
    spy = SimpleNamespace(
        plans=0, launches=[], pointers=lambda plan, operands, out: [(operands.gate, operands.up, out)]
    )

    def launcher(plan, call, operands, *outputs):
        spy.plans += 1
        for tensors in spy.pointers(plan, operands, *outputs):
            plan.launch(tensors, lambda addresses: spy.launches.append(list(addresses)))

    spy.implementation = Implementation(plan=launcher)
    monkeypatch.setattr("infiniops.runtime.operator.choose", lambda call, forced: Candidate("spy", spy.implementation))
    return spy


def addresses(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


def test_a_like_call_is_the_same_launch_with_its_own_addresses(spy):
    first, (x, y) = silu_mul(torch.ones(2, 2, 4), torch.ones(2, 2, 4)), torch.ones(2, 2, 2, 4)
    second = silu_mul(x, y)
    assert (spy.plans, len(spy.launches), spy.launches[-1]) == (1, 2, addresses(x, y, second))
    assert second.shape == first.shape == (2, 2, 4) and second.data_ptr() != first.data_ptr()


@pytest.mark.parametrize("first", [lambda x: (x[:6], x[4:10]), lambda x: (x[:6], x[8:14])], ids=["over", "near"])
def test_pointers_follow_their_own_argument_however_the_first_call_overlapped(spy, first):
    spy.pointers = lambda plan, operands, out: [(operands.gate[:, 4:].view(-1), operands.gate[0, 2:], operands.up)]
    silu_mul(*first(torch.ones(16)))
    silu_mul(x := torch.ones(12)[4:10], y := torch.ones(6))
    assert (spy.plans, spy.launches[-1]) == (1, [x.data_ptr() + 16, x.data_ptr() + 8, y.data_ptr()])


@pytest.mark.parametrize(
    "unlike",
    [
        lambda x: (torch.ones(8)[::2], x),
        lambda x: (torch.ones(5)[1:], x),
        lambda x: (x.half(), x.half()),
        lambda x: (x[:3], x[:3]),
        lambda x: (x, x, torch.ones(4)),
    ],
)
def test_any_other_call_is_planned_anew(spy, unlike):
    silu_mul(torch.ones(4), torch.ones(4))
    silu_mul(*unlike(torch.ones(4)))
    assert (spy.plans, len(spy.launches)) == (2, 2)


def test_an_input_that_needs_gradients_reaches_autograd(spy):
    silu_mul(torch.ones(4), torch.ones(4))
    assert silu_mul(torch.ones(4, requires_grad=True), torch.ones(4)).requires_grad


def test_a_negated_view_is_resolved_before_the_launch(spy):
    silu_mul(torch.ones(4), torch.ones(4))
    silu_mul(negated := torch.ones(4)._neg_view(), torch.ones(4))
    assert spy.launches[-1][0] != negated.data_ptr()


def test_a_wrong_call_raises_the_operators_own_error_each_time(spy):
    for up, message in [
        (torch.ones(5), "up must be of shape"),
        (torch.ones(4, device="meta"), "up must be on cpu"),
    ] * 2:
        with pytest.raises(ValueError, match=message):
            silu_mul(torch.ones(4), up)
    assert spy.launches == []


def test_an_observer_sees_every_call(spy):
    x, y, seen = torch.ones(4), torch.ones(4), []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Operators(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    silu_mul(x, y)
    for mode in (Functions, Operators):
        seen.clear()
        with mode():
            silu_mul(x, y)
        assert torch.ops.infiniops.silu_mul.default in seen
    with torch.profiler.profile() as profile:
        silu_mul(x, y)
    assert "infiniops::silu_mul" in [event.name for event in profile.events()]


def test_without_the_cache_every_call_is_planned(spy):
    silu_mul(x := torch.ones(4), x)
    with without_plan_cache():
        silu_mul(x, x)
    assert (spy.plans, len(spy.launches)) == (2, 2)


def test_a_default_device_is_no_obstacle_and_stays(spy):
    x, y = torch.ones(2, 4)
    with torch.device("meta"):
        assert silu_mul(x, y).is_cpu and silu_mul(x, y).is_cpu and torch.ones(1).is_meta
    assert (spy.plans, len(spy.launches)) == (1, 2)


def test_each_run_has_its_own_workspaces_and_frees_them(spy, allocated):
    def pointers(plan, operands, out):
        small, large = plan.workspace(torch.empty(7)), plan.workspace(torch.empty(2, 200))
        return [(operands.gate, small, large), (large[1], out)]

    spy.pointers = pointers
    results = [silu_mul(x := torch.ones(4), x) for _ in range(2)]
    (_, earlier, _), _, (gate, small, large), last = spy.launches
    assert (spy.plans, gate, large - small, last) == (1, x.data_ptr(), 512, [large + 800, results[1].data_ptr()])
    assert small != earlier and not allocated


def test_a_launch_that_fails_frees_the_workspace(spy, allocated):
    spy.pointers = lambda plan, operands, out: [(plan.workspace(torch.empty(7)),)]
    spy.launches = SimpleNamespace(append=lambda addresses: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        silu_mul(torch.ones(4), torch.ones(4))
    assert not allocated


def _uncacheable(plan, operands, out):
    plan.cacheable = False
    return [(out,)]


@pytest.mark.parametrize(
    "pointers",
    [lambda plan, operands, out: [(operands.gate.clone(), out)], _uncacheable],
    ids=["a copy", "as the launcher says"],
)
def test_a_plan_that_cannot_be_cached_is_made_and_run_once_a_call(spy, pointers):
    spy.pointers = pointers
    results = [silu_mul(torch.ones(4), torch.ones(4)) for _ in range(3)]
    assert [launch[-1] for launch in spy.launches] == addresses(*results)
    plans = spy.plans
    silu_mul(torch.ones(4), torch.ones(4))
    assert spy.plans == plans + 1


def test_a_call_that_converts_an_argument_still_skips_the_planning(spy):
    spy.pointers = lambda plan, operands, q, scale: [(operands.x, operands.scale, q)]
    quantize_int8(torch.ones(2, 4), torch.ones(1).half())
    plans, (q, _, _) = spy.plans, quantize_int8(x := torch.ones(2, 4), torch.ones(1).half())
    assert (spy.plans, spy.launches[-1][::2]) == (plans, addresses(x, q))


def test_a_backend_with_no_plan_runs_once_a_call(spy):
    spy.implementation = Implementation(lambda call, operands, out: spy.launches.append(out.copy_(operands.up)))
    assert [silu_mul(torch.ones(1), torch.full((1,), value)).item() for value in (2.0, 3.0)] == [2, 3]
    assert len(spy.launches) == 2


def test_a_result_that_pytorch_computes_is_never_cached(spy):
    operator = plan_cache.with_plan_cache(lambda x: (silu_mul(x, x), x.clone()))
    for value in (1.0, 2.0):
        assert operator(torch.full((2, 2), value))[1].eq(value).all()


def test_a_given_scale_is_returned_as_it_is(spy):
    spy.pointers = lambda plan, operands, q, scale: [(operands.scale, q, scale)]
    for _ in range(2):
        q, scale, zero_point = quantize_int8(torch.ones(2, 3, 4), given := torch.ones(1))
    assert (spy.plans, spy.launches[-1][:2]) == (1, addresses(given, q))
    assert (q.shape, q.dtype, given._version) == ((2, 3, 4), torch.int8, 0) and scale is given and zero_point is None


def test_out_is_written_directly_only_apart_from_the_operands(spy):
    x, y, out, both = torch.ones(4), torch.ones(4), torch.ones(4), torch.ones(8)
    silu_mul(both[:4], y, out=both[4:])
    assert spy.launches[-1][-1] != both[4:].data_ptr()
    plans = spy.plans
    assert silu_mul(x, y, out=out) is silu_mul(x, y, out=out) is out
    assert (spy.plans, spy.launches[-1], out._version) == (plans, addresses(x, y, out), 2)


def test_an_out_that_is_filled_through_a_copy_gets_each_calls_result(spy):
    def launcher(plan, call, operands, out):
        plan.launch((out, operands.up), lambda addresses: ctypes.memmove(*addresses, 16))

    spy.implementation = Implementation(plan=launcher)
    for value in (2.0, 3.0):
        assert silu_mul(torch.ones(4), torch.full((4,), value), out=torch.zeros(8)[::2]).eq(value).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["attention_decode", "attention_prefill"])
def test_a_plan_for_a_latent_cache_serves_no_other_cache_of_its_strides(spy, name, compiled):
    def launcher(plan, call, operands, out):
        spy.plans, latent = spy.plans + 1, operands.latent
        plan.launch((out,), lambda addresses: spy.launches.append(latent))

    spy.implementation, operator = Implementation(plan=launcher), getattr(infiniops, name)
    operator = torch.compile(operator, backend="aot_eager", fullgraph=True) if compiled else operator
    batch = [torch.tensor([4]), *[torch.tensor([0, 1])] * (name == "attention_prefill")]
    a, b = torch.ones(2, 1, 4, 1, 24)
    for keys, values in [(a, a), (a, b), (b, b), (b, a)]:
        operator(torch.ones(1, 2, 24), keys, values[..., :16], *batch)
    assert (spy.plans, spy.launches) == (2, [True, False, True, False])


def test_a_list_of_settings_is_part_of_the_key(spy):
    """The custom op of `linear` gets a format's settings that way."""
    operator = plan_cache.with_plan_cache(lambda x, settings: silu_mul(x, x))
    for settings in ([32, 1], [32, 1], [64, 1]):
        operator(torch.ones(4), settings)
    assert (spy.plans, len(spy.launches)) == (2, 3)


@pytest.mark.parametrize("keeps_an_address", [False, True])
def test_conformance_exposes_a_plan_that_keeps_an_address(spy, keeps_an_address):
    def launcher(plan, call, operands, out):
        kept = operands.up.data_ptr()
        plan.launch((out, operands.up), lambda to: ctypes.memmove(to[0], kept if keeps_an_address else to[1], 16))

    spy.implementation = Implementation(plan=launcher)
    with PlanOnCopies():
        result = silu_mul(torch.ones(4), torch.ones(5)[1:])
    assert result.tolist() == [0 if keeps_an_address else 1] * 4


def test_compiling_one_operator_does_not_count_against_the_others():
    torch.compiler.reset()
    x = torch.randn(2, 8)
    with torch._dynamo.config.patch(recompile_limit=1):
        for operator in (infiniops.quantize_int8, infiniops.quantize_fp8):
            assert torch.equal(torch.compile(operator, backend="eager", fullgraph=True)(x)[1], operator(x)[1])


@pytest.mark.parametrize("name", [name for name in OPERATORS if implements(CUDA_REGISTRY, name)])
def test_cached_plans_of_the_cuda_launchers_point_where_the_slow_path_does(allocated, monkeypatch, name):
    """Every plan is kept alive, so an address that two slow calls share is an argument's."""
    launches, plans, run, checked = [], [], Plan.run, 0
    monkeypatch.setattr(Plan, "run", lambda plan: (plans.append(plan), run(plan)))
    monkeypatch.setattr("infiniops_backends.cupy.jit.kernel.build", lambda *args: None)
    monkeypatch.setattr("infiniops.runtime.operator.describe_device", lambda device: H100)
    monkeypatch.setattr(Kernel, "_launch", lambda kernel, *args: launches.append((kernel.name, *args)))

    def launches_of(case):
        launches.clear()
        with infiniops.use_backend("cupy"):
            case.run()
        return [launch[:-1] for launch in launches], [address for launch in launches for address in launch[-1]]

    for seed in range(12):
        with patch.object(plan_cache, "_on_current_gpu", lambda value: False):
            case = make_case(name, seed, "cpu")
            (expected, first), (_, second) = launches_of(case), launches_of(case)
        slow_calls = len(plans)
        got, pointers = launches_of(case)
        assert got == expected
        assert all(pointer == a for pointer, a, b in zip(pointers, first, second, strict=True) if a == b and a)
        checked += len(plans) == slow_calls and bool(got)
    assert checked


WITHOUT_PRIVATE_NAMES = """
import sys, torch, torch.utils._pytree
for owner, names in [
    (torch._C, ["_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_dynamo", "_autograd"]),
    (torch._C, ["_cuda_getDevice", "_cuda_getCurrentRawStream", "_cuda_cudaCachingAllocator_raw_alloc"]),
    (torch.overrides, ["_get_current_function_mode_stack", "_pop_mode_temporarily"]),
    (torch.utils._pytree, ["tree_leaves"]),
]:
    for name in names:
        vars(owner).pop(name, None)
sys.modules["torch.utils._device"] = None
import infiniops
assert infiniops.runtime.plan_cache._is_observed()
assert infiniops.silu_mul(torch.zeros(2), torch.ones(2)).tolist() == [0, 0]
"""


def test_a_pytorch_without_the_private_names_takes_the_slow_path():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)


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


@on(GPU_TARGETS)
def test_operators_give_the_same_bits_either_way(device):
    rounds = [_calls() for _ in range(3)]
    for call in (call for calls in rounds for call in calls):
        with without_plan_cache():
            expected = call()
        torch.testing.assert_close(call(), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cached_plan_hides_nothing():
    x = torch.randn(1, 2048, device="cuda")
    weight = infiniops.W4Weight.quantize(torch.randn(64, 2048, device="cuda"))
    for _ in range(2):
        infiniops.linear_w4(x, weight)
    assert "cupy" in str(infiniops.explain(infiniops.linear_w4, x, weight))
    with infiniops.use_backend("cpu"), pytest.raises(RuntimeError, match="forced backend"):
        infiniops.linear_w4(x, weight)
    with pytest.raises(RuntimeError, match="inference only"):
        infiniops.linear_w4(x.requires_grad_(), weight).sum().backward()


@on(GPU_TARGETS)
@pytest.mark.parametrize("rows", [1, 300])
def test_a_thread_with_no_cuda_context_yet_runs_a_cached_plan(device, rows):
    weight = infiniops.quantize_weight(torch.randn(64, 2048, device=device), "w4a16").prepack()
    first, x = torch.randn(2, rows, 2048, device=device).half()
    expected = infiniops.linear(first.copy_(x), weight)
    out = infiniops.linear(first, weight, out=torch.empty_like(expected)).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(copy_context().run, infiniops.linear, x, weight, out=out).result()
    assert torch.equal(out, expected)
