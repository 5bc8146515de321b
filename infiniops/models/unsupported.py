"""The exception that hands a call over from our token loop to `model.generate`."""

from collections.abc import Mapping


class Unsupported(Exception):
    """The message names a feature of the call that our token loop does not serve, such as "a forward hook"."""


def decline_any(features: Mapping[str, object]) -> None:
    """Raise `Unsupported` for the first feature whose value is true."""
    for feature, present in features.items():
        if present:
            raise Unsupported(feature)
