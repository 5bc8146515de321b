import re
from dataclasses import replace
from itertools import islice

import pytest
import torch
from support import ALL_TARGETS, target

from infiniops import dispatch
from infiniops.conformance import OPERATORS, SEEDS, ConformanceError, check_case, make_case
from infiniops_backends.cpu import reference

SLICES = 8
FUSED = ("add_rms_norm", "silu_mul", "rotate_and_cache")


def suits_the_interpreter(operator, seed):
    """Triton's interpreter has no bfloat16 arithmetic, and takes minutes over the thousands of programs that quantize a
    large batch by blocks. It gets a sample of the rest; a GPU runs every case."""
    description = make_case(operator, seed, "cpu").description
    many_blocks = operator.endswith("fp8") and "blocks" in description and re.search(r"\bM=\d\d", description)
    return "bfloat16" not in description and not many_blocks


@pytest.mark.parametrize("part", range(SLICES))
@pytest.mark.parametrize("operator", [each for each in OPERATORS if each not in FUSED])
@pytest.mark.parametrize("target", ALL_TARGETS)
def test_backend_conforms(target, operator, part):
    backend, device = target
    seeds = SEEDS[part::SLICES]
    if target == ("nvidia", "cpu"):
        seeds = list(islice((seed for seed in seeds if suits_the_interpreter(operator, seed)), 5))
    assert seeds
    for seed in seeds:
        check_case(operator, seed, backend, device)


@pytest.mark.parametrize("operator", FUSED)
@pytest.mark.parametrize("where", [target("reference", "cpu"), target("reference", "cuda"), target("cupy", "cuda")])
def test_fused_operator_conforms(where, operator):
    for seed in SEEDS:
        check_case(operator, seed, *where)


@pytest.fixture
def break_linear_w4(monkeypatch):
    def install(run):
        broken = replace(reference.REGISTRY.implementations["linear_w4"], run=run)
        monkeypatch.setitem(reference.REGISTRY.implementations, "linear_w4", broken)
        dispatch.choose.cache_clear()

    yield install
    dispatch.choose.cache_clear()


def first_failure():
    with pytest.raises(ConformanceError) as failure:
        for seed in SEEDS:
            check_case("linear_w4", seed, "reference", "cpu")
    return str(failure.value)


def test_failure_says_what_is_off_and_how_to_rerun_it(break_linear_w4):
    def spoil_the_last_element(call, operands, out):
        reference.linear_w4(call, operands, out)
        out[-1, -1] += 1000

    break_linear_w4(spoil_the_last_element)
    assert re.fullmatch(
        r"linear_w4 on reference, seed (\d+) \(M=\d+, N=\d+, K=.*\): 1 of \d+ elements are off; the worst is out\[.*\n"
        r"rerun: infiniops check --backend reference --device cpu --operator linear_w4 --seed \1",
        first_failure(),
    )


def test_rms_bound_catches_a_small_error_in_every_element():
    expected = make_case("linear_w8a8i8", 0, "cpu").expected[0]
    exact = torch.ones(1000, dtype=torch.float64)
    judged = replace(expected, dtype=torch.float32, exact=exact, allowed=0.01)
    assert judged.fault((exact + 0.003).float()) is None
    assert judged.fault((exact + 0.009).float()).startswith("0 of 1000 elements are off")


def test_a_crash_is_reported_with_its_case(break_linear_w4):
    break_linear_w4(lambda *args: 1 / 0)
    assert "raised ZeroDivisionError" in first_failure()
