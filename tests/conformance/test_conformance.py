import re
from dataclasses import replace
from itertools import islice

import pytest
import torch
from support import ALL_TARGETS, COMPILED_TARGETS, target

from infiniops.conformance import FAR_SEEDS, OPERATORS, SEEDS, check_case, make_case
from infiniops.device import describe_device, resolve_device
from infiniops.runtime.discovery import load_backend

SLICES = 8
NEAR_SEEDS = [seed for seed in SEEDS if seed not in FAR_SEEDS]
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
    seeds = NEAR_SEEDS[part::SLICES]
    if target == ("nvidia", "cpu"):
        seeds = list(islice((seed for seed in seeds if suits_the_interpreter(operator, seed)), 5))
    assert seeds
    for seed in seeds:
        check_case(operator, seed, backend, device)


@pytest.mark.parametrize("operator", FUSED)
@pytest.mark.parametrize("where", [target("reference", "cpu"), target("reference", "cuda"), target("cupy", "cuda")])
def test_fused_operator_conforms(where, operator):
    for seed in NEAR_SEEDS:
        check_case(operator, seed, *where)


@pytest.mark.parametrize("target", COMPILED_TARGETS)
def test_offsets_past_32_bits(target):
    """One test for all operators, so that few processes hold this much of a GPU at once."""
    backend, device = target
    for operator in load_backend(backend, describe_device(resolve_device(device))).implementations:
        for seed in FAR_SEEDS:
            check_case(operator, seed, backend, device)
            torch.cuda.empty_cache()


def test_rms_bound_catches_a_small_error_in_every_element():
    expected = make_case("linear_w8a8i8", 0, "cpu").expected[0]
    exact = torch.ones(1000, dtype=torch.float64)
    judged = replace(expected, dtype=torch.float32, exact=exact, allowed=0.01)
    assert judged.fault((exact + 0.003).float()) is None
    assert judged.fault((exact + 0.009).float()).startswith("0 of 1000 elements are off")
