"""Timing the operators beside PyTorch's kernels and other libraries'. `infiniops bench` is its command line."""

from .cases.workloads import WORKLOADS, make_problem
from .measure.cold_copies import ColdCopies
from .measure.timing import time_calls
from .problems.problem import Entry, Problem

__all__ = ["WORKLOADS", "ColdCopies", "Entry", "Problem", "make_problem", "time_calls"]
