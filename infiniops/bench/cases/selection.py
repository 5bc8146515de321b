"""Narrowing a suite to some workloads, and changing its sizes."""

from collections.abc import Mapping, Sequence

from ...utils.messages import unknown
from .suite import crossed
from .workloads import WORKLOADS, Case, Size, find_workload


def select_cases(
    suite: Sequence[Case], workloads: Sequence[str], operators: Sequence[str], sizes: Mapping[str, list[Size]]
) -> list[Case]:
    """Return the cases of the named workloads and operators, or else all. `sizes` replace the suite's."""
    in_suite = list(dict.fromkeys(case.workload for case in suite))
    chosen = [*workloads, *(name for operator in operators for name in _workloads_of(operator, in_suite))] or in_suite
    dimensions = {name for workload in chosen for name in find_workload(workload).dimensions}
    if unused := [name for name in sizes if name not in dimensions]:
        raise ValueError(f"{unused[0]} is not a dimension of {' or '.join(chosen)}")
    cases = (
        case
        for workload in chosen
        for shape in _shapes_for(workload, suite)
        for case in crossed(workload, {name: size for name, size in shape.items() if name not in sizes} | dict(sizes))
    )
    return list(dict.fromkeys(cases))


def _workloads_of(operator: str, in_suite: Sequence[str]) -> list[str]:
    """Return the operator's workloads that the suite has, or all of them if it has none."""
    names = [name for name, workload in WORKLOADS.items() if workload.operator == operator]
    if not names:
        raise ValueError(unknown("operator", operator, dict.fromkeys(each.operator for each in WORKLOADS.values())))
    return [name for name in in_suite if name in names] or names


def _shapes_for(workload: str, suite: Sequence[Case]) -> list[dict[str, Size]]:
    """Return a workload's shapes. If the suite lacks it, use those of the workloads with the closest dimensions."""
    dimensions = set(WORKLOADS[workload].dimensions)

    def distance(case: Case) -> tuple[bool, int, int]:
        return case.workload != workload, len(dimensions - case.sizes.keys()), len(case.sizes.keys() - dimensions)

    nearest = min(map(distance, suite))
    return [case.sizes for case in suite if distance(case) == nearest]
