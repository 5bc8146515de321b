"""`infiniops bench`."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..bench.cases.workloads import Case
from ..bench.contenders import Role, select_contenders
from ..bench.llama_cpp.theirs import LlamaCpp
from ..bench.measure.floor import Floor, measure_floor
from ..bench.measure.timing import ROUNDS
from ..bench.results.csv_file import append_csv, start_csv
from ..bench.results.plot import check_plot, save_plot
from ..bench.results.row import Row, Status
from ..bench.results.tables import reason_lines, summary_lines, table_header, table_lines
from ..bench.runner import run_case
from ..device import describe_device, resolve_device
from ..runtime.dispatch import forced_backend
from .cases import Names, Schemes, Sizes, chosen_cases, split
from .options import DeviceName

_MODEL_ROUNDS = 3


def bench(
    suite: Annotated[
        str | None,
        typer.Option(help="A built-in suite or a file. The default is quick on a CPU and llama3_8b on a GPU."),
    ] = None,
    workloads: Names = None,
    operators: Names = None,
    contenders: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Time only these. By default all run, except reference on a GPU."),
    ] = None,
    scheme: Schemes = None,
    m: Sizes = None,
    n: Sizes = None,
    k: Sizes = None,
    groups: Sizes = None,
    context: Sizes = None,
    head_dim: Sizes = None,
    device: DeviceName = None,
    csv: Annotated[Path | None, typer.Option(help="Write each row to this file as it is measured.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot time against M, as .png or .svg.")] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"How many timed replays each contender gets: {ROUNDS}, or {_MODEL_ROUNDS} beside llama.cpp."
        ),
    ] = None,
    floor: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="US GB/S", help="The memory floor's latency and bandwidth. By default they are measured."),
    ] = None,
    llama_bench: Annotated[
        Path | None,
        typer.Option(help="llama.cpp's llama-bench. Time whole models on the CPU beside it, in place of a suite."),
    ] = None,
) -> None:
    """Time the operators beside PyTorch's kernels and the peers that are installed."""
    if llama_bench is not None:
        others = suite, workloads, operators, contenders, scheme, m, n, k, groups, context, head_dim, csv, plot, floor
        if any(others) or resolve_device(device or "cpu").type != "cpu":
            raise ValueError("--llama-bench times whole models on the CPU, and takes no other option but --rounds")
        _compare_with_llama_cpp(llama_bench, rounds or _MODEL_ROUNDS)
        return
    where = resolve_device(device)
    forced_backend()  # Raises for a name that does not exist.
    suite = ("quick" if where.type == "cpu" else "llama3_8b") if suite is None else suite
    cases = chosen_cases(
        suite, workloads, operators, scheme=scheme, groups=groups, n=n, k=k, context=context, head_dim=head_dim, m=m
    )
    timed = select_contenders(split(contenders), where)
    if floor and not (0 <= floor[0] < math.inf and 0 < floor[1] < math.inf):
        raise ValueError(f"--floor takes a latency in µs from 0 up and a bandwidth in GB/s above 0, got {floor}")
    csv, plot = (path and path.expanduser() for path in (csv, plot))
    _prepare_outputs(csv, plot)

    title = f"{describe_device(where)}, PyTorch {torch.__version__}"
    memory_floor = Floor(*floor) if floor else measure_floor(where)
    _show([f"{title}; floor {memory_floor}", "", *table_header()])
    ours = {each.name for each in timed if each.role is Role.OURS}
    rows: list[Row] = []
    try:
        for case in _with_progress(cases):
            measured = run_case(case, timed, where, memory_floor, rounds or ROUNDS)
            rows += measured
            if csv:
                append_csv(csv, measured)
            _show(table_lines(measured))
    finally:  # An interrupted run reports what it has.
        if reasons := list(reason_lines(rows)):
            _show(["", "Not timed:", *reasons])
        if ours:
            _show(["", *summary_lines(rows, ours)])
        if plot:
            save_plot(plot, rows, title)
    if faults := sum(row.contender in ours and row.status in (Status.WRONG, Status.FAILED) for row in rows):
        raise RuntimeError(f"{faults} of InfiniOps's own results failed or were wrong")


def _compare_with_llama_cpp(llama_bench: Path, rounds: int) -> None:
    from ..bench.llama_cpp.comparison import compare  # It needs the `hf` extra.

    llama_cpp = LlamaCpp(llama_bench)
    _show([f"{describe_device(torch.device('cpu'))}, {torch.get_num_threads()} threads", ""])
    _show(compare(llama_cpp, rounds))


def _prepare_outputs(csv: Path | None, plot: Path | None) -> None:
    """Check that both paths can be written before overwriting either."""
    if plot:
        check_plot(plot)
    if csv and plot and csv.resolve() == plot.resolve():
        raise ValueError(f"--csv and --plot both name {csv}")
    for path in filter(None, (csv, plot)):
        try:
            with path.open("ab") if path.exists() else TemporaryFile(dir=path.parent):
                pass
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror}") from None
    if csv:
        start_csv(csv)


def _with_progress(cases: Sequence[Case]) -> Iterator[Case]:
    """Show a progress bar on a terminal. Elsewhere the table shows the progress, as it is printed a case at a time."""
    console = Console(stderr=True, soft_wrap=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=f"{case.workload} {case.label}", completed=done)
            yield case


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)
