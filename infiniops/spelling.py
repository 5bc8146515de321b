"""Messages about what a user typed."""

from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST = 100


def brief(value: object) -> str:
    """The start of a value's `repr`, as a wrong file may be one long value."""
    text = repr(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def unknown(what: str, given: object, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = get_close_matches(str(given)[:_LONGEST].lower(), names, n=1, cutoff=0)[0]
    return f"unknown {what} {brief(given)}; did you mean {nearest!r}? (valid: {', '.join(names)})"
