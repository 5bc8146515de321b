"""Pairs each operator with the backends that implement it, so that tests keep no list of either."""

import pytest
from support import HAS_GPU

from infiniops import BackendError
from infiniops.conformance import OPERATORS, check_case, implements
from infiniops.device import describe_device, resolve_device
from infiniops.runtime.discovery import load_backend


def runs(target, operator):
    """Whether to test an operator on a (backend, device). A backend that fails to load is kept, so its tests fail."""
    backend, device = target
    if device == "cuda" and not HAS_GPU:
        return True
    registry = load_backend(backend, describe_device(resolve_device(device)))
    return isinstance(registry, str) or implements(registry, operator)


def operators_on(targets, operators=OPERATORS):
    """Parametrize a test's `operator` and `where` with each operator, on each of the targets that implements it."""
    cases = [
        pytest.param(operator, *each.values, id=f"{operator}-{each.id}", marks=each.marks)
        for operator in operators
        for each in targets
        if runs(*each.values, operator)
    ]
    return pytest.mark.parametrize(("operator", "where"), cases)


def check_if_served(operator, seed, backend, device):
    """Check a case. The only one that a backend may decline is a scheme for which it has no kernel."""
    try:
        check_case(operator, seed, backend, device)
    except BackendError as refusal:
        if operator not in ("linear", "moe") or "does not implement" not in str(refusal):
            raise
