"""Checking the regular expressions of a config, as `re` has no time limit."""

import re
from collections.abc import Iterator, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from ..utils.messages import brief

MOST_EXPRESSIONS = 5_000
MOST_CHARACTERS = 100_000
"""Of one list, which then compiles in about a second."""

_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)


def check_patterns(key: str, patterns: Sequence[str]) -> None:
    """Those that start with `re:`."""
    check_expressions(key, [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")])


def check_expressions(key: str, expressions: Sequence[str]) -> None:
    if len(expressions) > MOST_EXPRESSIONS or sum(map(len, expressions)) > MOST_CHARACTERS:
        raise ValueError(
            f"{key} may hold {MOST_EXPRESSIONS:,} regular expressions with {MOST_CHARACTERS:,} characters in all, and "
            "has more; name the layers instead"
        )
    for expression in expressions:
        _check_expression(key, expression)


def _check_expression(key: str, expression: str) -> None:
    """Refuse what does not compile, and the usual cause of a match that never ends, as in `(.*)*x` or `(.+_?)+x`."""
    try:
        re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{key}: {brief(expression)} is not a regular expression: {error}") from None
    for _, body in _open_repeats(_parser.parse(expression)):
        if any(least * inner.getwidth()[0] >= body.getwidth()[0] for least, inner in _open_repeats(body)):
            raise ValueError(
                f"{key}: {brief(expression)} repeats a repeat with nothing fixed in between, so a match could take "
                "years; remove the outer * or +"
            )


def _open_repeats(part: Any) -> Iterator[tuple[int, Any]]:
    """The least count and the body of each repeat that has no upper bound."""
    if isinstance(part, _parser.SubPattern | list | tuple):
        if isinstance(part, tuple) and any(part[0] is kind for kind in _REPEATS) and part[1][1] == _parser.MAXREPEAT:
            yield part[1][0], part[1][2]
        for each in part:
            yield from _open_repeats(each)
