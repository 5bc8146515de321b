"""Reads values as users type them, and words the errors about them."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches

_LONGEST = 100
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def brief(value: object) -> str:
    """Return the start of a value's `repr`, because a wrong file may parse as one very long value."""
    text = repr(value[:_LONGEST]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def unknown(what: str, given: object, valid: Iterable[str]) -> str:
    """Return the message for an unknown name, which suggests the nearest valid one."""
    names = list(valid)
    nearest = get_close_matches(plain_text(given)[:_LONGEST], names, n=1, cutoff=0)[0]
    return f"unknown {what} {brief(given)}; did you mean {nearest!r}? (valid: {', '.join(names)})"


def require_supported(name: str, value: object, supported: Sequence[object]) -> None:
    """Raise `NotImplementedError` for any other value of a setting. Values are shown as JSON spells them."""
    if value not in supported:
        others = " or ".join(map(json.dumps, supported))
        raise NotImplementedError(f"{name} = {json.dumps(value)[:200]} is not supported, only {others}")


def plain_text(value: object) -> str:
    """Return the value stripped and in lower case. One that is too large to be a word or a number is abridged."""
    large = isinstance(value, list | tuple | Mapping) or len(str(value)) > _LONGEST
    return brief(value) if large else str(value).strip().lower()


def whole_number(value: object) -> int | None:
    """Accept 32, 32.0 or either in quotes, as spreadsheets and JSON writers produce. Return None for anything else."""
    with suppress(ValueError):
        if (number := float(plain_text(value))).is_integer():
            return int(number)
    return None


def truth(key: str, value: object) -> bool:
    """Parse a boolean in any of YAML's spellings, quoted or not, or as 1 or 0."""
    text = plain_text(value).removesuffix(".0")
    if text not in (*_TRUE, *_FALSE):
        raise ValueError(f"{key} must be true or false, got {brief(value)}")
    return text in _TRUE
