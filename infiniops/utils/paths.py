"""A path as a user gives it."""

import os


def expand_path(what: str, given: str | os.PathLike[str]) -> str:
    """With `~` expanded. An empty one, as from an unset shell variable, would pass for the current folder."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{what} must be a string or a path, got {type(given).__name__}")
    if not os.fspath(given):
        raise ValueError(f"{what} is an empty string")
    return os.path.expanduser(given)  # noqa: PTH111 (a Path would mangle a name on the Hub)
