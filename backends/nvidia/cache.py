"""Our Triton kernels' files, kept as `kernel_files.py` keeps them. Triton loads a damaged file, and must write.

Triton has one cache manager for the process, so the one here leaves other kernels to Triton's own.
"""

import json
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from ..kernel_files import find, store

ours: ContextVar[bool] = ContextVar("ours", default=False)
"""Whether what Triton builds now is for this backend."""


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
    """The options ask for the folders of Triton's debugging aids."""
    return _CheckedCache(key) if ours.get() and not options else FileCacheManager(key, **options)


knobs.cache.manager_class = knobs.cache.manager_class or _manager
