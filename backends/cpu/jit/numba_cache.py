"""A disk cache for Numba's functions that recompiles a damaged entry and tolerates a read-only folder.

Numba's own cache raises in both cases, and has no public hook for either.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps

from ...kernel_files import checksum


def keep_on_disk(kernel: Any) -> Any:
    """Use this in place of `cache=True`."""
    with suppress(RuntimeError):  # Numba has found no folder that it can write.
        kernel._cache = _Cache(kernel.py_func)
    return kernel


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name, stamp = self._impl.filename_base, self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, name, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Stores each entry with a checksum and its key, as concurrent processes may give two signatures the same file.

    Loading suppresses every exception, because unpickling damaged bytes can raise any.
    """

    def save(self, key: Any, data: Any) -> None:
        entry = dumps((key, data))
        super().save(key, (checksum(entry), entry))

    def load(self, key: Any) -> Any:
        with suppress(Exception):
            expected, entry = super().load(key)
            if checksum(entry) == expected:
                saved_key, data = pickle.loads(entry)
                return data if saved_key == key else None
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}
