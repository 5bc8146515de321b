"""Checks and expands the paths that users give."""

import os


def expand_path(what: str, given: str | os.PathLike[str]) -> str:
    """Expand `~`. An empty path, as from an unset shell variable, is refused, as it would mean the current folder."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{what} must be a string or a path, got {type(given).__name__}")
    if not os.fspath(given):
        raise ValueError(f"{what} is an empty string")
    return os.path.expanduser(given)  # noqa: PTH111 (a Path would mangle a name on the Hub)
