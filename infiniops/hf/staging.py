"""Replacing some of a folder's files all together, or not at all."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

_PREFIX = ".saving-"


@contextmanager
def staging(folder: Path, outdated: Callable[[Path], Iterable[str]]) -> Iterator[Path]:
    """An empty folder to write in. Its files then move into `folder`, from which those that they outdate go.

    Args:
        outdated: given the new files, names the old ones that go although no new one has their name.
    """
    for other in folder.glob(f"{_PREFIX}*"):  # It may be in use, or hold the only copies of older files.
        warnings.warn(f"{other} is from a save that was killed, or is still running", stacklevel=4)
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(mkdtemp(prefix=_PREFIX, dir=folder))  # Inside it, so that a move is a rename.
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(folder, new, old, outdated(new))
    except BaseException:
        if not any(old.glob("*")):  # Otherwise even moving them back failed, and these are the only copies.
            shutil.rmtree(work)
            for each in created:
                each.rmdir()
        raise
    shutil.rmtree(work)


def _swap(folder: Path, new: Path, old: Path, outdated: Iterable[str]) -> None:
    """config.json leaves first and arrives last, so a folder that a crash leaves half done does not load."""
    arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == "config.json")
    leaving = dict.fromkeys([*reversed(arriving), *outdated])
    for name in leaving:  # Of a checkpoint's names, only the folder of chat templates has no suffix.
        if (folder / name).suffix and (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a file has to go")
    moves = [(folder / name, old / name) for name in leaving if (folder / name).exists()]
    moves += [(new / name, folder / name) for name in arriving]
    done = []
    try:
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise
