"""The CSV file. Rows are appended as they are measured, so that an interrupted run keeps them."""

import csv
from collections.abc import Iterable
from pathlib import Path

from .row import Row

_FIGURES = ("us", "tflops", "gb_per_s", "floor_share", "peer_ratio", "error")


def start_csv(path: Path) -> None:
    _write(path, "w", [("workload", "shape", "contender", "status", *_FIGURES, "best_peer", "note")])


def append_csv(path: Path, rows: Iterable[Row]) -> None:
    _write(path, "a", map(_cells, rows))


def _cells(row: Row) -> tuple[str | None, ...]:
    figures = (None if (value := getattr(row, name)) is None else f"{value:.6g}" for name in _FIGURES)
    return row.case.workload, row.case.label, row.contender, row.status, *figures, row.best_peer, row.note


def _write(path: Path, mode: str, lines: Iterable[Iterable[str | None]]) -> None:
    with path.open(mode, encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(lines)
