"""Compiled kernels on disk. A cache only saves time, so one that is damaged or cannot be written costs a build.

A damaged binary can crash the process that loads it, so each file has its checksum in its name.
"""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

_stand_ins: list[TemporaryDirectory[str]] = []
"""For folders that cannot be written. They last as long as the process."""


def find(path: Path) -> Path | None:
    """The file that `store` made for `path`, if it is whole."""
    with suppress(OSError):
        for found in path.parent.glob(f"{path.stem}-*{path.suffix}"):
            if found.name == _name(path, found.read_bytes()):
                return found
    return None


def store(path: Path, data: bytes) -> Path:
    """Returns the file that holds `data`."""
    try:
        return _write(path.with_name(_name(path, data)), data)
    except OSError:
        _stand_ins.append(folder := TemporaryDirectory(prefix="infiniops-"))
        return _write(Path(folder.name, _name(path, data)), data)


def checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def _name(path: Path, data: bytes) -> str:
    return f"{path.stem}-{checksum(data)}{path.suffix}"


def _write(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:  # A temporary file would be for this user alone.
        (partial := Path(folder, path.name)).write_bytes(data)
        return partial.replace(path)  # Atomic: another process sees the whole file or none.
