"""Messages about what a user typed."""

import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches

_LONGEST = 100
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def brief(value: object) -> str:
    """The start of a value's `repr`, as a wrong file may be one long value."""
    text = repr(value[:_LONGEST]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def unknown(what: str, given: object, valid: Iterable[str]) -> str:
    names = list(valid)
    nearest = get_close_matches(plain_text(given)[:_LONGEST], names, n=1, cutoff=0)[0]
    return f"unknown {what} {brief(given)}; did you mean {nearest!r}? (valid: {', '.join(names)})"


def plain_text(value: object) -> str:
    """Without its case and the space round it. What is too large to be a word or a number is abridged."""
    large = isinstance(value, list | tuple | Mapping) or len(str(value)) > _LONGEST
    return brief(value) if large else str(value).strip().lower()


def whole_number(value: object) -> int | None:
    """32, 32.0 or either in quotes, as spreadsheets and JSON writers leave it."""
    with suppress(ValueError):
        if (number := float(plain_text(value))).is_integer():
            return int(number)
    return None


def truth(key: str, value: object) -> bool:
    """In any of YAML's spellings, quoted or not, or as 1 or 0."""
    text = plain_text(value).removesuffix(".0")
    if text not in (*_TRUE, *_FALSE):
        raise ValueError(f"{key} must be true or false, got {brief(value)}")
    return text in _TRUE
