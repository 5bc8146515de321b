"""One contender's result on one case."""

from dataclasses import dataclass
from enum import StrEnum, auto

from ..cases.workloads import Case


class Status(StrEnum):
    OK = auto()
    WRONG = auto()
    """The result is outside the tolerance, so it is timed but not ranked."""
    SKIPPED = auto()
    """The contender is not installed, or declined the case."""
    FAILED = auto()
    """The contender raised an exception."""


@dataclass(frozen=True)
class Row:
    case: Case
    contender: str
    status: Status
    note: str = ""
    us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    floor_share: float | None = None
    """The memory floor's time divided by this row's."""
    peer_ratio: float | None = None
    """The best peer's time divided by this row's."""
    best_peer: str | None = None
    error: float | None = None
