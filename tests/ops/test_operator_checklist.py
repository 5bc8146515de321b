"""Each declared operator has the parts that must be written by hand. The other tests find it in the registry."""

import pytest
from support import CPU

from infiniops.bench import WORKLOADS
from infiniops.bench.cases.suite import built_in_suites, load_suite
from infiniops.conformance import OPERATORS, implements
from infiniops.conformance.generator import GENERATORS
from infiniops.runtime.discovery import load_backend

GPU_CASES = [case for name in built_in_suites() if name != "quick" for case in load_suite(name)]


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_has_a_reference_cases_and_a_workload(operator):
    workloads = {name for name, workload in WORKLOADS.items() if workload.operator == operator}
    parts = {
        "a definition in backends/cpu/reference/": implements(load_backend("reference", CPU), operator),
        f"a `@case_generator` named {operator} in infiniops/conformance/cases/": operator in GENERATORS,
        "a workload in infiniops/bench/cases/workloads.py": workloads,
        "a line in configs/suites/quick.yaml": workloads & {case.workload for case in load_suite("quick")},
        "a line in another suite, at a GPU's sizes": workloads & {case.workload for case in GPU_CASES},
    }
    missing = [part for part, found in parts.items() if not found]
    assert not missing, f"{operator} needs {', and '.join(missing)}"


def test_every_generator_and_workload_names_a_declared_operator():
    assert {*GENERATORS, *(workload.operator for workload in WORKLOADS.values())} <= set(OPERATORS)
