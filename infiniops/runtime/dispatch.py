"""Choosing an implementation for a call, and a layout for a weight."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from ..backend import Call, Implementation, Layout
from ..device import Device
from ..utils.messages import unknown
from .discovery import installed_backends, load_backend, load_backends

_forced: ContextVar[str | None] = ContextVar("forced_backend", default=None)
_warned: set[tuple[str, Device, str]] = set()


class BackendError(RuntimeError):
    """The forced backend cannot serve a call."""


class Candidate(NamedTuple):
    backend: str
    implementation: Implementation


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on one backend. A call that it cannot serve raises, with the reason."""
    check_installed(name, "use_backend")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def forced_backend() -> str | None:
    """Return the backend named by `use_backend`, or else by INFINIOPS_BACKEND."""
    if name := _forced.get():
        return name
    if name := os.environ.get("INFINIOPS_BACKEND"):
        check_installed(name, "INFINIOPS_BACKEND")
    return name or None


def survey(call: Call) -> tuple[list[Candidate], dict[str, str]]:
    """Return the implementations that accept a call, fastest first, and each other backend's reason."""
    verdicts = {name: _consider(name, call) for name in installed_backends()}
    accepted = [Candidate(name, found) for name, found in verdicts.items() if not isinstance(found, str)]
    accepted.sort(key=lambda c: (call.layout in c.implementation.layouts, c.implementation.rank(call)), reverse=True)
    return accepted, {name: reason for name, reason in verdicts.items() if isinstance(reason, str)}


@cache
def choose(call: Call, forced: str | None) -> Candidate:
    if forced:
        found = _consider(forced, call)
        if isinstance(found, str):
            raise BackendError(f"{call.operator}: the forced backend {forced!r} cannot serve this call: {found}")
        return Candidate(forced, found)
    accepted, declined = survey(call)
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    if not accepted:
        raise BackendError(f"{call.operator}: no backend can serve this call ({reasons})")
    fallback = (call.operator, call.device, reasons)
    if accepted[0].backend == "reference" and call.device.kind != "cpu" and fallback not in _warned:
        _warned.add(fallback)
        warnings.warn(f"{call.operator} runs on the slow reference backend ({reasons})", RuntimeWarning, stacklevel=2)
    return accepted[0]


def is_served(call: Call, forced: str | None) -> bool:
    """Whether `choose` would find an implementation."""
    return any(not isinstance(_consider(name, call), str) for name in ([forced] if forced else installed_backends()))


def choose_layout(call: Call, forced: str | None, scheme: str) -> Layout | None:
    """Return the layout for a scheme that is preferred by the backend that would serve `call` with a plain weight."""
    for name in [forced] if forced else [candidate.backend for candidate in survey(call)[0][:1]]:
        registry = load_backend(name, call.device)
        if not isinstance(registry, str) and (implementation := registry.implementations.get(call.operator)):
            read = (each for each in registry.layouts if each.name in implementation.layouts)
            return next((each for each in read if scheme in each.schemes and each.suits(call.device)), None)
    return None


def find_layout(name: str, device: Device) -> Layout:
    layouts = {layout.name: layout for registry in load_backends(device).values() for layout in registry.layouts}
    if name not in layouts:
        raise BackendError(f"no backend on {device} reads the layout {name!r}")
    return layouts[name]


def _consider(backend: str, call: Call) -> Implementation | str:
    registry = load_backend(backend, call.device)
    if isinstance(registry, str):
        return registry
    if (implementation := registry.implementations.get(call.operator)) is None:
        return f"does not implement {call.operator}"
    if unknown_options := call.options - registry.options_of(call.operator):
        return f"does not implement {' or '.join(sorted(unknown_options))}"
    reason = implementation.declines(call)
    return str(reason) if reason else implementation


def check_installed(name: str, source: str) -> None:
    if name not in installed_backends():
        raise ValueError(f"{source}: {unknown('backend', name, installed_backends())}")
