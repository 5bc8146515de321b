"""The cases and tolerances that every backend must pass. `infiniops check` runs them."""

from .schemes import implements
from .suite import FAR_SEEDS, OPERATORS, SEEDS, ConformanceError, check_case, make_case

__all__ = ["FAR_SEEDS", "OPERATORS", "SEEDS", "ConformanceError", "check_case", "implements", "make_case"]
