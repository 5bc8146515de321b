"""A kernel's tiles: from the GPU's tuning table where it has an entry, and otherwise by the kernel's own rule.

A table is `<GPU>.yaml` in `table_folder()`. It maps a kernel's name, then a form and a shape, to a tiling's fields:

    cupy.scaled_mm:
      fp8 256x6144x4096: {tokens: 128, outputs: 96, cluster: 2, depth: 1}
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from . import Call
from .plan import the_long_way

Table = dict[str, dict[str, dict[str, int]]]


class Fields(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


Tiling = TypeVar("Tiling", bound=Fields)


@dataclass
class Trial:
    """Makes a call take one of its candidates, and learns what they are."""

    index: int
    kernel: str = ""
    key: str = ""
    candidates: Sequence[Fields] = ()


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


class Tunable(Generic[Tiling]):
    def __init__(self, kernel: str, candidates: Callable[[Call, str], Sequence[Tiling]]) -> None:
        """`candidates(call, form)` lists the tilings that are worth trying, with the rule's choice first."""
        self.kernel, self._candidates = kernel, cache(candidates)
        self._chosen: dict[tuple[Call, str], Tiling] = {}

    def choose(self, call: Call, form: str) -> Tiling:
        """`form` is a word for whatever else, beside the sizes, the best tiling depends on."""
        if trial := _trial.get():
            trial.kernel, trial.key, trial.candidates = self.kernel, _key(call, form), self._candidates(call, form)
            return self._candidates(call, form)[trial.index]
        if (call, form) not in self._chosen:
            self._chosen[call, form] = self._look_up(call, form)
        return self._chosen[call, form]

    def choose_finely(self, call: Call, form: str, rows: int) -> list[tuple[Call, Tiling]]:
        """A tiling for each part of the call's range of batches, and first for the one that holds `rows`.

        Hopper's large tiles that fill the GPU at 1024 rows leave half of it idle at 513, so there a range has four
        parts. The caller builds them all at once, so that no later batch in the range compiles anything.
        """
        if not call.device.has_wgmma or call.rows < 256 or len(call.sizes) > 2:
            return [(call, self.choose(call, form))]
        quarters = _quarters(call, ceil_div(8 * rows, call.rows))
        return [(quarter, self.choose(quarter, form)) for quarter in quarters[: 1 if _trial.get() else 4]]

    def _look_up(self, call: Call, form: str) -> Tiling:
        candidates, path, key = self._candidates(call, form), table_path(call.device), _key(call, form)
        entry = _read_once(path).get(self.kernel, {}).get(key)
        listed = next((each for each in candidates if each._asdict() == entry), None)
        if entry is not None and listed is None:  # Another version may have written it. Only candidates surely fit.
            warnings.warn(f"{path}: {self.kernel} cannot use {entry} for {key}; tune it again", stacklevel=2)
        return listed or candidates[0]


@cache
def _quarters(call: Call, first_eighths: int) -> list[Call]:
    in_order = sorted((5, 6, 7, 8), key=lambda eighths: eighths < first_eighths)
    return [call._replace(rows=call.rows * eighths // 8) for eighths in in_order]


@contextmanager
def trial(index: int) -> Iterator[Trial]:
    token = _trial.set(started := Trial(index))
    try:
        with the_long_way():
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
    return {kernel: entries or {} for kernel, entries in table.items()}


_read_once = cache(read_table)


def _key(call: Call, form: str) -> str:
    n, k, *groups = call.sizes
    return f"{form} {'x'.join(map(str, (*groups, call.rows, n, k)))}"
