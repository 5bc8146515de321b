"""The printed report: Markdown tables, and the reason for each row that was not timed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import geometric_mean

from .row import Row, Status

# A negative width aligns its column left. Widths are fixed so that rows can be printed as they are measured.
_RESULTS = {
    "workload": -20,
    "shape": -20,
    "contender": -17,
    "µs": 8,
    "TFLOPS": 7,
    "GB/s": 6,
    "floor": 5,
    "ratio": 5,
    "error": 6,
    "note": -4,
}
_SUMMARY = {
    "workload": -20,
    "contender": -10,
    "compared": 8,
    "mean ratio": 10,
    "worst ratio": 11,
    "at": -20,
    "lowest floor": 12,
    "worst error": 11,
}


def table_header() -> list[str]:
    return _header(_RESULTS)


def table_lines(rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        if row.us is not None:
            speeds = _cell(row.us, ".1f"), _rate(row.tflops), _rate(row.gb_per_s)
            ratio = "WRONG" if row.status is Status.WRONG else _cell(row.peer_ratio, ".2f")
            verdicts = _cell(row.floor_share, ".0%"), ratio, _cell(row.error, ".4f")
            yield _line(_RESULTS, [row.case.workload, row.case.label, row.contender, *speeds, *verdicts, row.note])


def reason_lines(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a line for each contender and reason, with the cases that it covers."""
    untimed = defaultdict(list)
    for row in rows:
        if row.us is None:
            untimed[row.contender, row.note].append(row)
    for (contender, reason), covered in untimed.items():
        yield f"- {contender} ({_covered(covered, [row for row in rows if row.contender == contender])}): {reason}"


def summary_lines(rows: Iterable[Row], contenders: Collection[str]) -> Iterator[str]:
    """For each workload, yield the geometric mean and the worst of these contenders' ratios to the best peer."""
    groups = defaultdict(list)
    for row in rows:
        if row.contender in contenders:
            groups[row.case.workload, row.contender].append(row)
    yield from _header(_SUMMARY)
    for names, group in groups.items():
        if any(row.status is not Status.SKIPPED for row in group):
            yield _line(_SUMMARY, [*names, *_summarize(group)])


def _summarize(rows: Sequence[Row]) -> list[str]:
    ratios = {row.case.label: row.peer_ratio for row in rows if row.peer_ratio is not None}
    worst = min(ratios, key=ratios.__getitem__, default="")
    return [
        f"{len(ratios)} of {len(rows)}",
        _cell(geometric_mean(ratios.values()) if ratios else None, ".3f"),
        _cell(ratios.get(worst), ".3f"),
        worst,
        _cell(min((row.floor_share for row in rows if row.floor_share is not None), default=None), ".0%"),
        _cell(max((row.error for row in rows if row.error is not None), default=None), ".4f"),
    ]


def _covered(some: Sequence[Row], every: Sequence[Row]) -> str:
    """List the cases in `some`, or just a workload's name if all of its cases are among them."""
    if len(some) == len(every):
        return "every case"
    cases = {row.case for row in some}
    partly = {row.case.workload for row in every if row.case not in cases}
    names = (
        f"{row.case.workload} {row.case.label}" if row.case.workload in partly else row.case.workload for row in some
    )
    return ", ".join(dict.fromkeys(names))


def _cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _rate(value: float | None) -> str:
    """Format a rate to about three significant figures, whether it is a CPU's or a GPU's."""
    return _cell(value, ".0f" if not value or value >= 100 else ".1f" if value >= 1 else ".4f")


def _header(columns: dict[str, int]) -> list[str]:
    rules = ["-" * -width if width < 0 else "-" * (width - 1) + ":" for width in columns.values()]
    return [_line(columns, list(columns)), _line(columns, rules)]


def _line(columns: dict[str, int], cells: Sequence[str]) -> str:
    widths = columns.values()
    padded = (cell.ljust(-width) if width < 0 else cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
    return f"| {' | '.join(padded)} |"
