"""Matches layer names against patterns, and checks regular expressions beforehand, as `re` has no time limit."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from ..utils.messages import brief

MAX_EXPRESSIONS = 5_000
MAX_CHARACTERS = 100_000
"""A list of expressions within both limits compiles in about a second."""

_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)


def matches(pattern: str, name: str) -> bool:
    """Whether a pattern matches a module or one that contains it."""
    if pattern.startswith("re:"):
        found = re.match(pattern.removeprefix("re:"), name) is not None
    else:
        found = fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    return found or ("." in name and matches(pattern, name.rpartition(".")[0]))


def check_patterns(key: str, patterns: Sequence[str]) -> None:
    """Check the patterns that are regular expressions, which start with `re:`."""
    check_expressions(key, [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")])


def check_expressions(key: str, expressions: Sequence[str]) -> None:
    if len(expressions) > MAX_EXPRESSIONS or sum(map(len, expressions)) > MAX_CHARACTERS:
        raise ValueError(
            f"{key} may hold {MAX_EXPRESSIONS:,} regular expressions with {MAX_CHARACTERS:,} characters in all, and "
            "has more; name the layers instead"
        )
    for expression in expressions:
        _check_expression(key, expression)


def _check_expression(key: str, expression: str) -> None:
    """Refuse invalid syntax, and nested repeats such as `(.*)*x` or `(.+_?)+x`, which backtrack catastrophically."""
    try:
        re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{key}: {brief(expression)} is not a regular expression: {error}") from None
    for _, body in _unbounded_repeats(_parser.parse(expression)):
        if any(least * inner.getwidth()[0] >= body.getwidth()[0] for least, inner in _unbounded_repeats(body)):
            raise ValueError(
                f"{key}: {brief(expression)} repeats a repeat with nothing fixed in between, so a match could take "
                "years; remove the outer * or +"
            )


def _unbounded_repeats(part: Any) -> Iterator[tuple[int, Any]]:
    """Yield the minimum count and the body of each repeat that has no upper bound."""
    if isinstance(part, _parser.SubPattern | list | tuple):
        if isinstance(part, tuple) and any(part[0] is kind for kind in _REPEATS) and part[1][1] == _parser.MAXREPEAT:
            yield part[1][0], part[1][2]
        for each in part:
            yield from _unbounded_repeats(each)
