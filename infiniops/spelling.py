"""The message for a name that does not exist."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(what: str, given: object, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = get_close_matches(str(given).lower(), names, n=1, cutoff=0)[0]
    return f"unknown {what} {given!r}; did you mean {nearest!r}? (valid: {', '.join(names)})"
