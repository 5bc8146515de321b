"""Which operator a backend is asked for when `linear` is called with each scheme."""

from functools import partial

import torch

from ..backend import Call, Registry
from ..formats.schemes import FORMATS
from ..ops.linear import linear
from ..runtime.operator import describe_call


def linear_call(scheme: str) -> Call:
    """Describe a call of `linear` on a CPU. For a scheme with an operator of its own, the `Call` names that one."""
    zeros = torch.zeros(128, 128, dtype=torch.bfloat16, device="cpu")
    return describe_call(partial(linear, zeros, FORMATS[scheme].quantize(zeros)))


def reached_operators(operator: str) -> set[str]:
    """Return the operators that backends are asked for when `operator` is called. Most reach only themselves."""
    if operator == "add_rms_norm_linear":  # Unfused, it begins with the norm.
        return {operator, "add_rms_norm"}
    if operator == "rotate_and_attend":
        return {operator, "rotate_and_cache"}
    return {linear_call(scheme).operator for scheme in FORMATS} if operator == "linear" else {operator}


def implements(registry: Registry, operator: str) -> bool:
    """Whether a backend has an implementation for any call of `operator`."""
    return not reached_operators(operator).isdisjoint(registry.implementations)
