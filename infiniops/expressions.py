"""Checking a regular expression from a config, as `re` has no time limit."""

import re
from collections.abc import Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from .spelling import brief

_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT)


def check_expression(key: str, expression: str) -> None:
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
