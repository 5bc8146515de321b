"""The conformance suite catches the faults that kernels have, when they are seeded into the reference."""

import re
from dataclasses import fields, is_dataclass, replace

import pytest
import torch

import infiniops
from infiniops.backend import Layout
from infiniops.conformance import FAR_SEEDS, OPERATORS, SEEDS, ConformanceError, check_case, make_case
from infiniops.conformance.schemes import reached_operators
from infiniops.formats.schemes import FORMATS
from infiniops.runtime import dispatch
from infiniops.utils.arithmetic import ceil_div
from infiniops_backends.cpu import reference

GEMMS = ("scaled_mm", "grouped_scaled_mm", "linear_w8a8i8", "linear_fp8", "linear_w4", "linear")
TILE = 16


@pytest.fixture
def seed_fault(monkeypatch):
    """`fault(run, operands, *outputs)` replaces an operator. `run(operands, *outputs)` is the correct one."""

    def spoil(operator, fault, changes):
        right = reference.REGISTRY.implementations[operator]

        def run(call, *arguments):
            fault(lambda *changed: right.run(call, *changed), *arguments)

        monkeypatch.setitem(reference.REGISTRY.implementations, operator, replace(right, run=run, **changes))

    def install(operator, fault, **changes):
        for each in reached_operators(operator) & reference.REGISTRY.implementations.keys():
            spoil(each, fault, changes)
        dispatch.choose.cache_clear()

    yield install
    dispatch.choose.cache_clear()


def first_failure(operator):
    with pytest.raises(ConformanceError) as failure:
        for seed in SEEDS:
            check_case(operator, seed, "reference", "cpu")
    return str(failure.value)


def with_operands(change):
    return lambda run, operands, *outputs: run(replace(operands, **change(operands)), *outputs)


def swapped(first, second):
    """Swap two operands where their shapes agree, as a kernel that mixes up two pointers would."""

    def change(operands):
        a, b = getattr(operands, first), getattr(operands, second)
        return {} if a is None or b is None or a.shape != b.shape else {first: b, second: a}

    return with_operands(change)


def window_off_by(keys):
    return with_operands(lambda operands: {"window": operands.window and max(operands.window + keys, 1)})


def lost_last_tile(dim):
    """The grid is rounded down, though never to nothing."""

    def fault(run, operands, out, *more):
        run(operands, out, *more)
        out.movedim(dim, 0)[max(out.shape[dim] // TILE, 1) * TILE :] = 0

    return fault


def lost_last_columns(name):
    """The loop along K is rounded down."""

    def change(operands):
        x = getattr(operands, name).clone()
        x[:, max(x.shape[1] // TILE, 1) * TILE :] = 0
        return {name: x}

    return with_operands(change)


def offsets_in_32_bits(run, operands, *outputs):
    """A row whose offset overflows is read as zeros, and never written."""
    stand_ins = []

    def narrowed(value):
        if is_dataclass(value):
            return replace(value, **{each.name: narrowed(getattr(value, each.name)) for each in fields(value)})
        for dim, stride in enumerate(value.stride() if isinstance(value, torch.Tensor) else ()):
            if (value.shape[dim] - 1) * stride >= 2**31:
                reached, stand_in = ceil_div(2**31, stride), value.clone()
                stand_in.movedim(dim, 0)[reached:] = 0
                stand_ins.append((value.narrow(dim, 0, reached), stand_in.narrow(dim, 0, reached)))
                return stand_in
        return value

    run(narrowed(operands), *outputs)
    for rows, stand_in in stand_ins:
        rows.copy_(stand_in)


FAULTS = {
    **{
        ("dropped bias", operator): with_operands(lambda operands: {"bias": None})
        for operator in GEMMS
        if operator != "grouped_scaled_mm"
    },
    ("swapped scales", "scaled_mm"): swapped("scale_a", "scale_b"),
    ("swapped scales", "attention_decode"): swapped("k_scale", "v_scale"),
    ("swapped scales", "write_kv_cache"): swapped("k_scale", "v_scale"),
    ("the groups' scales reversed", "grouped_scaled_mm"): with_operands(lambda each: {"scale_b": each.scale_b.flip(0)}),
    **{("lost last rows", operator): lost_last_tile(0) for operator in (*GEMMS, "quantize_int8", "quantize_fp8")},
    **{("lost last outputs", operator): lost_last_tile(-1) for operator in (*GEMMS, "attention_decode", "silu_mul")},
    **{("lost last terms", each): lost_last_columns("input" if "linear" in each else "a") for each in GEMMS},
    ("dropped gate_up_bias", "moe"): with_operands(lambda operands: {"gate_up_bias": None}),
    ("dropped down_bias", "moe"): with_operands(lambda operands: {"down_bias": None}),
    ("another gating", "moe"): with_operands(lambda each: {"gating": each.gating.replace("gelu_tanh", "silu")}),
    ("ids cut to 32 bits", "moe"): with_operands(lambda operands: {"expert_ids": operands.expert_ids.int()}),
    ("dropped bias", "route"): with_operands(lambda operands: {"bias": None}),
    ("dropped bias", "linear_route"): with_operands(lambda operands: {"router_bias": None}),
    ("no runs", "route"): with_operands(lambda operands: {"groups": 1, "top_groups": 1}),
    **{("window too long", each): window_off_by(1) for each in ("attention_decode", "attention_prefill")},
    ("window too short", "attention_decode"): window_off_by(-1),
    ("lost last rows", "attention_prefill"): lost_last_tile(0),
    ("a first start of 0", "attention_prefill"): with_operands(
        lambda each: {"query_starts": each.query_starts.where(each.query_starts > each.query_starts[0], 0)}
    ),
}


@pytest.mark.parametrize(("fault", "operator"), FAULTS)
def test_a_fault_is_caught(seed_fault, fault, operator):
    seed_fault(operator, FAULTS[fault, operator])
    assert "elements are off" in first_failure(operator)


@pytest.mark.parametrize("scheme", FORMATS)
def test_linear_catches_an_error_of_two_percent_in_any_one_scheme(monkeypatch, scheme):
    def spoiled(input, weight, bias, out):
        return infiniops.linear(input, weight, bias, out).mul_(1.02 if weight.scheme == scheme else 1)

    monkeypatch.setattr("infiniops.nn.functional.linear", spoiled)
    assert re.search(f"scheme={scheme},.*elements are off", first_failure("linear"))


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_32_bit_offset_is_caught_in_each_large_operand(seed_fault, operator):
    seed_fault(operator, offsets_in_32_bits)
    spread, caught = set(), set()
    for seed in FAR_SEEDS:
        spread |= set(re.findall(r"(\w+)=far", make_case(operator, seed, "cpu").description))
        try:
            check_case(operator, seed, "reference", "cpu")
        except ConformanceError as failure:
            caught |= set(re.findall(r"(\w+)=far.*elements are off", str(failure)))
    assert caught == spread != set()


def flipped(weight):
    return weight.codes.flip(0), weight.scales, weight.zeros


def unchanged(weight):
    return weight.codes, weight.scales, weight.zeros


@pytest.mark.parametrize(
    ("pack", "unpack", "message"),
    [
        (flipped, unchanged, "unpack does not give back the codes"),  # Packing twice would hide this one.
        (lambda each: (each.codes, each.scales.half(), each.zeros), unchanged, "unpack does not give back the scales"),
        (lambda codes, scales, zeros: (codes, scales, zeros), unchanged, "raised TypeError"),
        (flipped, lambda weight: weight.codes.view(-1, 3), "raised "),
    ],
)
@pytest.mark.parametrize("operator", ["linear_w4", "linear"])
def test_a_layout_that_loses_its_weight_is_caught(monkeypatch, operator, pack, unpack, message):
    broken = Layout("broken", pack, unpack)
    monkeypatch.setattr("infiniops.formats.packable.choose_layout", lambda call, forced, scheme: broken)
    monkeypatch.setattr("infiniops.formats.packable.find_layout", lambda name, device: broken)
    assert re.search(f"its layout.*{message}.*\nrerun: ", first_failure(operator))


@pytest.mark.parametrize(
    ("rank", "message"), [(lambda call: None, "its rank must be a number"), (lambda call: call.m, "AttributeError")]
)
def test_a_rank_that_would_break_dispatch_is_caught(seed_fault, rank, message):
    seed_fault("silu_mul", lambda run, *arguments: run(*arguments), rank=rank)
    assert message in first_failure("silu_mul")


def test_a_failure_says_what_is_off_and_how_to_rerun_it(seed_fault):
    def spoil_the_last_element(run, operands, out):
        run(operands, out)
        out[-1, -1] += 1000

    seed_fault("linear_w4", spoil_the_last_element)
    assert re.fullmatch(
        r"linear_w4 on reference, seed (\d+) \(M=\d+, N=\d+, K=.*\): 1 of \d+ elements are off; the worst is out\[.*\n"
        r"rerun: infiniops check --backend reference --device cpu --operator linear_w4 --seed \1",
        first_failure("linear_w4"),
    )


def test_a_crash_is_reported_with_its_case(seed_fault):
    seed_fault("linear_w4", lambda *arguments: 1 / 0)
    assert "raised ZeroDivisionError" in first_failure("linear_w4")
