"""Shortens the errors that `transformers` raises about a model's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten


def summarize_error(error: Exception) -> str:
    return shorten(f"{type(error).__name__}: {error}", 250)


@contextmanager
def errors_from_reading(what: str) -> Iterator[None]:
    """Raise a short `ValueError` in place of the many long errors of `transformers` and its parsers."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {what}: {summarize_error(error)}") from error
