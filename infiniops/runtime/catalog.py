"""The list of operators, from which the exports, the support table and the tests' lists follow."""

from collections.abc import Callable
from typing import Any

OPERATORS: dict[str, Callable[..., Any]] = {}
"""Each operator's public function, by name. The `operator` decorator fills it."""
