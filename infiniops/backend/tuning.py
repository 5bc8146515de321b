"""A kernel's tiles: from the GPU's tuning table where it has an entry, and otherwise by the kernel's own rule.

A table is `<GPU>.yaml` in `table_folder()`. It maps a kernel's name, then a form and a shape, to a tiling's fields:

    cupy.scaled_mm:
      fp8 256x6144x4096: {tokens: 128, outputs: 96, cluster: 2, depth: 1}
"""

import os
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from ..device import Device
from ..utils.arithmetic import ceil_div
from ..utils.settings_file import read_settings_file
from .call import Call, Gemm
from .plan import without_plan_cache

Table = dict[str, dict[str, dict[str, int]]]

_RENAMED_FIELDS = {"sharers": "multicast"}
"""The names that fields have in the tables of version 0.1.0, and their names now."""


class Fields(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


Tiling = TypeVar("Tiling", bound=Fields)
Form = TypeVar("Form", bound=Hashable)
"""Whatever the best tiling depends on besides the sizes. Its `str` is the first word of its keys in a table."""


@dataclass
class Trial:
    """Makes a call take one of its candidates, and learns what they are."""

    index: int
    kernel: str = ""
    key: str = ""
    candidates: Sequence[Fields] = ()


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


class Tunable(Generic[Form, Tiling]):
    """A GEMM kernel's choice of tiles."""

    def __init__(self, kernel: str, candidates: Callable[[Call[Gemm], Form], Sequence[Tiling]]) -> None:
        """`candidates(call, form)` lists the tilings that are worth trying, with the rule's choice first."""
        self.kernel, self._candidates = kernel, cache(candidates)
        self._chosen: dict[tuple[Call[Gemm], Form], Tiling] = {}

    def choose(self, call: Call[Gemm], form: Form) -> Tiling:
        if trial := _trial.get():
            trial.kernel, trial.key, trial.candidates = self.kernel, _key(call, form), self._candidates(call, form)
            return self._candidates(call, form)[trial.index]
        if (call, form) not in self._chosen:
            self._chosen[call, form] = self._look_up(call, form)
        return self._chosen[call, form]

    def choose_by_subrange(self, call: Call[Gemm], form: Form, rows: int) -> list[tuple[Call[Gemm], Tiling]]:
        """A tiling for each quarter of the call's range of batches, and first for the one that holds `rows`.

        Hopper's large tiles that fill the GPU at 1024 rows leave half of it idle at 513, so there a range is
        divided. The caller builds all four at once, so that no later batch in the range compiles anything.
        """
        if not call.device.has_wgmma or call.rows < 256 or call.problem.grouped:
            return [(call, self.choose(call, form))]
        quarters = _quarters(call, ceil_div(8 * rows, call.rows))
        return [(quarter, self.choose(quarter, form)) for quarter in quarters[: 1 if _trial.get() else 4]]

    def _look_up(self, call: Call[Gemm], form: Form) -> Tiling:
        candidates, path, key = self._candidates(call, form), table_path(call.device), _key(call, form)
        entry = _read_once(path).get(self.kernel, {}).get(key)
        listed = next((each for each in candidates if each._asdict() == entry), None)
        if entry is not None and listed is None:  # Another version may have written it. Only candidates surely fit.
            warnings.warn(f"{path}: {self.kernel} cannot use {entry} for {key}; tune it again", stacklevel=2)
        return listed or candidates[0]


@cache
def _quarters(call: Call[Gemm], first_eighths: int) -> list[Call[Gemm]]:
    in_order = sorted((5, 6, 7, 8), key=lambda eighths: eighths < first_eighths)
    return [call._replace(rows=call.rows * eighths // 8) for eighths in in_order]


@contextmanager
def trial(index: int) -> Iterator[Trial]:
    token = _trial.set(started := Trial(index))
    try:
        with without_plan_cache():
            yield started
    finally:
        _trial.reset(token)


def table_folder() -> Path:
    return Path(os.environ.get("INFINIOPS_TUNING_DIR") or str(files("infiniops_configs") / "tuning")).expanduser()


def table_path(device: Device) -> Path:
    return table_folder() / f"{'_'.join(re.findall('[a-z0-9]+', device.name.lower()))}.yaml"


def read_table(path: Path) -> Table:
    try:
        table = read_settings_file(path) if path.exists() else None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(table := table or {}, dict) or not all(isinstance(each or {}, dict) for each in table.values()):
        raise ValueError(f"{path}: expected kernels' names, each with its shapes and their tilings")
    return {
        kernel: {key: _migrate(tiling) for key, tiling in (entries or {}).items()} for kernel, entries in table.items()
    }


def _migrate(tiling: Any) -> Any:
    if not isinstance(tiling, dict):  # `Tunable` warns of it when the entry is used.
        return tiling
    return {_RENAMED_FIELDS.get(field, field): value for field, value in tiling.items()}


_read_once = cache(read_table)


def _key(call: Call[Gemm], form: Hashable) -> str:
    n, k, groups = call.problem
    return f"{form} {'' if groups is None else f'{groups}x'}{call.rows}x{n}x{k}"
