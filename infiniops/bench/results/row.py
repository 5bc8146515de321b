"""One contender's result on one case."""

from dataclasses import dataclass
from enum import StrEnum, auto

from ..cases.workloads import Case


class Status(StrEnum):
    OK = auto()
    WRONG = auto()
    """Timed, but not ranked."""
    SKIPPED = auto()
    """Absent, or declined the case."""
    FAILED = auto()
    """Raised."""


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
    """The floor's time over this one."""
    peer_ratio: float | None = None
    """The best peer's time over this one."""
    best_peer: str | None = None
    error: float | None = None
