"""A Triton cache manager that stores this backend's kernels through kernel_files.py.

Triton's own manager loads damaged files, and fails if it cannot write. Triton has one manager for the whole process, so
this one passes all other kernels on to Triton's own.
"""

import json
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from ..kernel_files import find, store

ours: ContextVar[bool] = ContextVar("ours", default=False)
"""Whether the kernel that Triton is building belongs to this backend."""


class _CheckedCache:
    """A `triton.runtime.cache.CacheManager`. A group is stored as its files' names."""

    def __init__(self, key: str) -> None:
        self._folder = Path(knobs.cache.dir, key)

    def get_file(self, filename: str) -> str | None:
        found = find(self._folder / filename)
        return str(found) if found else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        return str(store(self._folder / filename, data if isinstance(data, bytes) else str(data).encode()))

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        listing = find(self._folder / f"{filename}.group")
        group = {name: self.get_file(name) for name in json.loads(listing.read_bytes())} if listing else {}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        self.put(json.dumps([*group]), f"{filename}.group")


def _manager(key: str, **options: bool) -> Any:
    """Return the cache for a key. Triton passes options only for its debugging folders, which it manages itself."""
    return _CheckedCache(key) if ours.get() and not options else FileCacheManager(key, **options)


knobs.cache.manager_class = knobs.cache.manager_class or _manager
