"""`infiniops tune`."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from ..backend.tuning import Table, read_table, table_path
from ..bench.tuner import tune_case
from ..device import describe_device, resolve_device
from .cases import Names, Schemes, Sizes, chosen_cases
from .options import DeviceName


def tune(
    suite: Annotated[str, typer.Option(help="A built-in suite or a file, which gives the shapes.")] = "llama3_8b",
    workloads: Names = None,
    scheme: Schemes = None,
    m: Sizes = None,
    n: Sizes = None,
    k: Sizes = None,
    groups: Sizes = None,
    device: DeviceName = None,
) -> None:
    """Time each tiling of these shapes, and write those that beat the built-in rules to the GPU's tuning table."""
    where = resolve_device(device)
    cases = chosen_cases(suite, workloads, None, scheme=scheme, groups=groups, n=n, k=k, m=m)
    if where.type == "cpu":
        raise ValueError("tune needs a GPU: the kernels for a CPU have no tiles to choose")
    gpu = describe_device(where)
    path = table_path(gpu)
    table = read_table(path)
    _write(path, table, gpu.name)  # If this fails, it does so before any timing.
    done: set[tuple[str, str]] = set()  # Workloads that end in the same GEMM share its entry, and the first decides.
    for case in cases:
        if finding := tune_case(case, where, done):
            done.add((finding.kernel, finding.key))
            finding.enter(table)
            _write(path, table, gpu.name)
            times = f"{finding.rule_us:.1f} µs by the rule, {finding.best_us:.1f} with {finding.best}"
            print(f"{finding.kernel} {finding.key}: {times}", flush=True)
    print(f"{path} has {sum(map(len, table.values()))} entries")


def _write(path: Path, table: Table, gpu: str) -> None:
    entries = {kernel: each for kernel, each in table.items() if each}
    text = yaml.safe_dump(entries, default_flow_style=None, sort_keys=False, width=120)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f"# The tilings that beat the kernels' rules on an {gpu}, from scripts/tune.\n{text}", "utf-8")
    partial.replace(path)
