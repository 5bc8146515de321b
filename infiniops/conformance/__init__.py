"""The cases and tolerances that every backend must pass. `infiniops check` runs them."""

from .suite import FAR_SEEDS, OPERATORS, SEEDS, ConformanceError, check_case, make_case

__all__ = ["FAR_SEEDS", "OPERATORS", "SEEDS", "ConformanceError", "check_case", "make_case"]
