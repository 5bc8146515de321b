import re
from dataclasses import replace
from itertools import islice, product

import pytest
import torch
from operator_targets import check_if_served, operators_on
from support import ALL_TARGETS, COMPILED_TARGETS

from infiniops.conformance import FAR_SEEDS, OPERATORS, SEEDS, implements, make_case
from infiniops.device import describe_device, resolve_device
from infiniops.formats.schemes import FORMATS
from infiniops.runtime.discovery import load_backend

SLICES = 8
SLOWEST = ["moe", "attention_prefill"]
NEAR_SEEDS = [seed for seed in SEEDS if seed not in FAR_SEEDS]


def suits_the_interpreter(operator, seed):
    """Whether Triton's interpreter can run a case. It gets a sample of those, and a GPU runs every case.

    It has no bfloat16 arithmetic, and takes minutes over the thousands of programs that block-quantize a large batch.
    A mixture of experts launches as many for a few dozen tokens, and attention is as slow on a long context.
    """
    description = make_case(operator, seed, "cpu").description
    blocked = (operator.endswith("fp8") and "blocks" in description) or "scheme=fp8_block" in description
    many_blocks = blocked and re.search(r"\bM=\d\d", description)
    by_token = ("moe", "route", "linear_route", "rotate_and_cache", "add_rms_norm", "silu_mul")
    many_tokens = operator in by_token and re.search(r"\b([TM]|tokens)=\d\d", description)
    many_keys = ("attention" in operator or "attend" in operator) and re.search(
        r"\b(B=\d\d|(longest|context)=([3-9]|\d\d)\d\d)", description
    )
    return "bfloat16" not in description and not many_blocks and not many_tokens and not many_keys


@pytest.mark.parametrize("part", range(SLICES))
@operators_on(ALL_TARGETS, [name for name in OPERATORS if name not in SLOWEST])
def test_backend_conforms(operator, where, part):
    check_slice(operator, where, part)


@pytest.mark.parametrize("part", [0, *(pytest.param(each, marks=pytest.mark.integration) for each in range(1, SLICES))])
@operators_on(ALL_TARGETS, SLOWEST)
def test_the_slowest_operators_conform(operator, where, part):
    """All but one slice run with the integration tests."""
    check_slice(operator, where, part)


def check_slice(operator, where, part):
    backend, device = where
    seeds = NEAR_SEEDS[part::SLICES]
    if where == ("nvidia", "cpu"):
        counts = {"linear_w4": 3, "moe": 3 if part else 1, "attention_decode": 2}
        counts |= dict.fromkeys(("linear", "route", "linear_route", "attention_prefill", "rotate_and_attend"), 1)
        counts |= dict.fromkeys(("add_rms_norm", "add_rms_norm_linear", "silu_mul", "rotate_and_cache"), 1)
        count = counts.get(operator, 5)
        seeds = list(islice((seed for seed in seeds if suits_the_interpreter(operator, seed)), count))
    if operator in ("add_rms_norm_linear", "rotate_and_attend") and backend not in ("cupy", "reference"):
        seeds = seeds[:1]  # These backends run it as separate operators, which have cases of their own.
    assert seeds
    for seed in seeds:
        check_if_served(operator, seed, backend, device)


@pytest.mark.parametrize("operator", ["linear", pytest.param("moe", marks=pytest.mark.integration)])
def test_every_scheme_is_drawn_with_every_dtype(operator):
    descriptions = [make_case(operator, seed, "cpu").description for seed in NEAR_SEEDS]
    drawn = {re.search(r"scheme=(\w+).* dtype=(\w+)", each).groups() for each in descriptions}
    assert drawn == set(product(FORMATS, ("float16", "bfloat16", "float32")))


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_offsets_past_32_bits(target):
    """This is one test for all operators, so that few processes hold this much of a GPU at once."""
    backend, device = target
    registry = load_backend(backend, describe_device(resolve_device(device)))
    for operator in (each for each in OPERATORS if implements(registry, each)):
        for seed in FAR_SEEDS:
            check_if_served(operator, seed, backend, device)
            torch.cuda.empty_cache()


def test_rms_bound_catches_a_small_error_in_every_element():
    expected = make_case("linear_w8a8i8", 0, "cpu").expected[0]
    exact = torch.ones(1000, dtype=torch.float64)
    judged = replace(expected, dtype=torch.float32, exact=exact, allowed=0.01)
    assert judged.fault((exact + 0.003).float()) is None
    assert judged.fault((exact + 0.009).float()).startswith("0 of 1000 elements are off")
