"""The disk cache of compiled kernels. If it is damaged or cannot be written, the kernel is simply built again.

A damaged binary can crash the process that loads it, so each file has its checksum in its name.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

_fallback_folders: list[TemporaryDirectory[str]] = []
"""These replace cache folders that cannot be written, and last as long as the process."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "infiniops"
    return Path(os.environ.get("INFINIOPS_CACHE_DIR") or default).expanduser()


def find(path: Path) -> Path | None:
    """Return the file that `store` made for `path`, if its checksum matches."""
    with suppress(OSError):
        for found in path.parent.glob(f"{path.stem}-*{path.suffix}"):
            if found.name == _name(path, found.read_bytes()):
                return found
    return None


def store(path: Path, data: bytes) -> Path:
    """Write `data` to the cache, or else to a temporary folder, and return the file."""
    try:
        return _write(path.with_name(_name(path, data)), data)
    except OSError:
        _fallback_folders.append(folder := TemporaryDirectory(prefix="infiniops-"))
        return _write(Path(folder.name, _name(path, data)), data)


def checksum(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def _name(path: Path, data: bytes) -> str:
    return f"{path.stem}-{checksum(data)}{path.suffix}"


def _write(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:  # A temporary file would be readable by this user alone.
        (partial := Path(folder, path.name)).write_bytes(data)
        return partial.replace(path)  # The rename is atomic, so other processes never see a partial file.
