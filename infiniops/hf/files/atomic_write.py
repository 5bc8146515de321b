"""Replacing some of a folder's files all together, or not at all.

The new files are written to a hidden folder inside it, so that each move is a rename. config.json leaves first and
arrives last: while it is absent the folder does not load, and a journal of the moves says how to undo them.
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
def staging(folder: Path, outdated: Callable[[], Iterable[str]]) -> Iterator[Path]:
    """An empty folder to write in. Its files then move into `folder`, from which those that they outdate go.

    Args:
        outdated: once the new files are written, names the old ones that go although no new one has their name.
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
        moves = _plan(work, outdated())
        (work / _JOURNAL).write_text(json.dumps(moves))
        _flush(work / _JOURNAL, *(work / "new").rglob("*"))
        with _signals_deferred():
            for source, target in moves:
                _move(folder, folder / source, folder / target)
    finally:
        with _signals_deferred():
            _undo_unfinished(work)  # If this fails, the old files are kept for `undo_killed_saves`.
            lock.release()
            _remove(work)
            with suppress(OSError):  # They hold the new checkpoint, or files that another program put there.
                for each in created:
                    each.rmdir()


def undo_killed_saves(folder: Path) -> None:
    """The system frees a process's lock when it dies, which tells its hidden folder from that of a running save."""
    for lock in folder.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(Timeout):
            with FileLock(lock, timeout=0):
                _undo_unfinished(lock.parent)
            _remove(lock.parent)


def _plan(work: Path, outdated: Iterable[str]) -> list[tuple[str, str]]:
    """The renames, by paths inside the folder, which may itself be moved before they are undone."""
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


def _undo_unfinished(work: Path) -> None:
    """The files themselves show which moves were made. A count would be wrong if it were interrupted after a rename."""
    folder = work.parent
    if os.path.lexists(folder / _CONFIG):
        return
    try:
        moves = json.loads((work / _JOURNAL).read_text())
    except (FileNotFoundError, ValueError):  # Nothing moves until it is whole.
        return
    for move in reversed(moves):
        source, target = (folder / name for name in move)
        if not all(path.parent.resolve().is_relative_to(folder.resolve()) for path in (source, target)):
            raise ValueError(f"{work / _JOURNAL} names a file outside {folder}")
        if os.path.lexists(target) and not os.path.lexists(source):
            _move(folder, target, source)


def _move(folder: Path, source: Path, target: Path) -> None:
    """The folders inside `folder` come and go with their files, as the user's may share them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
    if source.parent != folder:
        with suppress(OSError):
            source.parent.rmdir()


def _remove(work: Path) -> None:
    with suppress(FileNotFoundError):  # It was never made, or another process has cleared it away.
        shutil.rmtree(work)


def _flush(*paths: Path) -> None:
    """After a power cut, a rename could otherwise be on the disk without the contents that it names."""
    for path in filter(Path.is_file, paths):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C and `kill` take effect after the block. Python handles signals only in the main thread."""
    with ExitStack() as pending, ExitStack() as handlers:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if (usual := signal.getsignal(number)) is not None:  # A handler that C installed cannot be put back.
                handlers.callback(signal.signal, number, usual)
                signal.signal(number, lambda number, _: pending.callback(signal.raise_signal, number))
        yield
