"""The plot of time against M, with a panel for each workload and each set of its other sizes."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...utils.arithmetic import ceil_div
from ..contenders import DEFAULT_DISPATCH, Role, all_contenders
from .row import Row, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _MOST_TICKS = 4, 7


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"the name of a plot must end in .png or .svg, got {path}")
    if find_spec("matplotlib") is None:
        raise ImportError("a plot needs matplotlib: install InfiniOps with its `bench` extra")


def save_plot(path: Path, rows: Sequence[Row], title: str) -> None:
    """Plot the rows, leaving out wrong results."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for row in rows:
        if row.status is Status.OK:
            others = ", ".join(f"{name} {size}" for name, size in row.case.sizes.items() if name != "m")
            panels[f"{row.case.workload}\n{others}"].append(row)
    columns, lines = min(len(panels), _COLUMNS), ceil_div(len(panels), _COLUMNS)
    figure = Figure(figsize=(max(3.2 * columns, 6.4), 2.6 * lines + 1), layout="constrained")
    figure.suptitle(title)
    for index, (name, panel) in enumerate(panels.items(), start=1):
        _draw(figure.add_subplot(lines, columns, index), name, panel)
    if legend := {line.get_label(): line for axes in figure.axes for line in axes.lines}:
        figure.legend(handles=legend.values(), loc="outside lower center", ncols=max(2 * columns, 4), frameon=False)
    with rc_context({"svg.fonttype": "none"}):  # Keeping text as text, not outlines, makes a much smaller SVG.
        figure.savefig(path, dpi=90)


def _draw(axes: "Axes", title: str, rows: Sequence[Row]) -> None:
    from matplotlib.ticker import LogFormatter

    for contender in dict.fromkeys(row.contender for row in rows):
        points = sorted((row.case.sizes["m"], row.us) for row in rows if row.contender == contender)
        axes.loglog(*zip(*points, strict=True), label=contender, **_style(contender))
    batches = sorted({int(row.case.sizes["m"]) for row in rows})
    ticks = batches if len(batches) <= _MOST_TICKS else [8**i for i in range((batches[-1].bit_length() + 2) // 3)]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.2, 0.4)))
    axes.set(xlabel="M", ylabel="µs")
    axes.set_title(title, fontsize="medium")
    axes.grid(alpha=0.3)


def _style(contender: str) -> dict[str, Any]:
    """Give a contender the same colour and marker in every plot."""
    if contender == DEFAULT_DISPATCH:
        return {"color": "black", "marker": "o", "markersize": 4, "linewidth": 2, "zorder": 3}
    if all_contenders()[contender].role is Role.CONTEXT:
        return {"color": "black", "linestyle": ":", "linewidth": 1}
    index = list(all_contenders()).index(contender)
    return {"color": f"C{index}", "marker": ".x"[index // 10 % 2], "linewidth": 1}
