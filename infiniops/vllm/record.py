"""The record of what the plug-in decided in this process, for the log and for the key of vLLM's compile cache."""

import hashlib
from importlib.metadata import version

from ..runtime.dispatch import forced_backend

reasons: set[str] = set()
"""Why layers of the model that is being loaded stay on vLLM's kernels."""

_decisions = hashlib.sha256()


def declined(reason: str) -> None:
    reasons.add(reason)
    decided(reason)


def decided(decision: object) -> None:
    """Note something that a compiled graph holds as a constant, such as the layout of a weight."""
    _decisions.update(repr(decision).encode())


def cache_key() -> str:
    """vLLM drops a compiled graph's guards, so only this key keeps a graph from running on another layout."""
    return f"infiniops {version('infiniops')}, backend {forced_backend()}, layers {_decisions.hexdigest()}"
