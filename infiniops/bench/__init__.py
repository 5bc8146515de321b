"""Timing the operators beside PyTorch's kernels and other libraries'. `infiniops bench` is its command line."""

from .copies import ColdCopies
from .problem import Entry, Problem
from .timing import time_calls
from .workloads import WORKLOADS, make_problem

__all__ = ["WORKLOADS", "ColdCopies", "Entry", "Problem", "make_problem", "time_calls"]
