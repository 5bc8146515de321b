"""Replaces a checkpoint's files atomically: all of them change, or none.

The new files are written to a hidden staging folder inside the target, so that each move is a rename. config.json is
moved out first and in last. While it is absent the folder does not load, and a journal says how to roll the moves back.
"""

import json
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

_PREFIX, _LOCK, _JOURNAL, _CONFIG = ".saving-", "lock", "moves.json", "config.json"
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def atomic_write(folder: Path, outdated: Callable[[], Iterable[str]]) -> Iterator[Path]:
    """Yield an empty staging folder. When the block ends, its files move into `folder` and outdated ones are removed.

    Args:
        outdated: called once the new files are written. It names old files to remove although no new one replaces them.
    """
    for other in folder.glob(f"{_PREFIX}*"):  # It may be in use, or hold the only copies of older files.
        warnings.warn(f"{other} is from a save that was killed, or is still running", stacklevel=4)
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    work = folder / f"{_PREFIX}{uuid4().hex}"
    lock = FileLock(work / _LOCK)
    try:
        (work / "new").mkdir(parents=True)
        lock.acquire()
        yield work / "new"
        moves = _plan_moves(work, outdated())
        (work / _JOURNAL).write_text(json.dumps(moves))
        _fsync(work / _JOURNAL, *(work / "new").rglob("*"))
        with _signals_deferred():
            for source, target in moves:
                _move(folder, folder / source, folder / target)
    finally:
        with _signals_deferred():
            _roll_back(work)  # If this fails, the old files remain for `roll_back_killed_saves`.
            lock.release()
            _remove(work)
            with suppress(OSError):  # Folders stay if they hold the new checkpoint or another program's files.
                for each in created:
                    each.rmdir()


def roll_back_killed_saves(folder: Path) -> None:
    """The system releases a dead process's lock, which tells its staging folder from that of a running save."""
    for lock in folder.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(Timeout):
            with FileLock(lock, timeout=0):
                _roll_back(lock.parent)
            _remove(lock.parent)


def _plan_moves(work: Path, outdated: Iterable[str]) -> list[tuple[str, str]]:
    """Return the renames. Their paths are relative, because the folder may be moved before they are rolled back."""
    folder = work.parent
    names = [path.relative_to(work / "new").as_posix() for path in (work / "new").rglob("*") if path.is_file()]
    arriving = sorted(names, key=lambda name: name == _CONFIG)
    leaving = [name for name in dict.fromkeys([*reversed(arriving), *outdated]) if os.path.lexists(folder / name)]
    for name in (*leaving, *arriving):
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a file has to go")
        for parent in (folder / each for each in Path(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                raise NotADirectoryError(f"{parent} is a link or a file, where a folder has to go")
    moves = [(name, f"{work.name}/old/{name}") for name in leaving]
    return moves + [(f"{work.name}/new/{name}", name) for name in arriving]


def _roll_back(work: Path) -> None:
    """Undo an unfinished save. The files show which moves were made; a counter could miss the last rename."""
    folder = work.parent
    if os.path.lexists(folder / _CONFIG):
        return
    try:
        moves = json.loads((work / _JOURNAL).read_text())
    except (FileNotFoundError, ValueError):  # Nothing moves until the journal is complete.
        return
    for move in reversed(moves):
        source, target = (folder / name for name in move)
        if not all(path.parent.resolve().is_relative_to(folder.resolve()) for path in (source, target)):
            raise ValueError(f"{work / _JOURNAL} names a file outside {folder}")
        if os.path.lexists(target) and not os.path.lexists(source):
            _move(folder, target, source)


def _move(folder: Path, source: Path, target: Path) -> None:
    """Subfolders are created and removed as needed, and never moved whole, as they may hold the user's files too."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
    if source.parent != folder:
        with suppress(OSError):
            source.parent.rmdir()


def _remove(work: Path) -> None:
    with suppress(FileNotFoundError):  # It was never made, or another process has cleared it away.
        shutil.rmtree(work)


def _fsync(*paths: Path) -> None:
    """After a power cut, a rename could otherwise be on the disk without the contents that it names."""
    for path in filter(Path.is_file, paths):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Make Ctrl-C and `kill` take effect after the block. Python handles signals only in the main thread."""
    with ExitStack() as pending, ExitStack() as handlers:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if (usual := signal.getsignal(number)) is not None:  # A handler that C installed cannot be put back.
                handlers.callback(signal.signal, number, usual)
                signal.signal(number, lambda number, _: pending.callback(signal.raise_signal, number))
        yield
