"""Finding the installed backends and importing them on first use."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points

from ..backend import PLAIN, Backend, Implementation, Layout, Registry
from ..device import Device, DeviceLike, describe_device, resolve_device
from ..utils.messages import brief, unknown
from .catalog import OPERATORS


@cache
def installed_backends() -> dict[str, EntryPoint]:
    """Return the entry points by name. One whose name is taken is listed as `name@module`, so that none is hidden."""
    found: dict[str, EntryPoint] = {}
    for entry in sorted(entry_points(group="infiniops.backends"), key=_precedence):
        found[f"{entry.name}@{entry.value.partition(':')[0]}" if entry.name in found else entry.name] = entry
    if not found:
        raise RuntimeError("no backend is registered: InfiniOps must be installed, as by `pip install .`")
    return dict(sorted(found.items()))


@cache
def load_backend(name: str, device: Device) -> Registry | str:
    """Return a backend's registry, or the reason that it has none for this device."""
    entry = installed_backends()[name]
    try:
        if not isinstance(backend := entry.load(), Backend):
            return f"has an entry point, {entry.value}, that is no Backend"
        if reason := backend.declines(device):
            return reason if isinstance(reason, str) else "declines this device"
        if not isinstance(registry := import_module(backend.module).REGISTRY, Registry):
            return f"has a {backend.module}.REGISTRY that is no Registry"
        fault = next(_faults(registry), None) or next(_layout_clashes(registry, entry, device), None)
        return f"has a wrong REGISTRY: {fault}" if fault else registry
    except Exception as error:  # One broken backend must leave the others working.
        return f"failed to import ({type(error).__name__}: {error})"


def load_backends(device: Device) -> dict[str, Registry]:
    """Return the backends that run on a device."""
    loaded = {name: load_backend(name, device) for name in installed_backends()}
    return {name: registry for name, registry in loaded.items() if isinstance(registry, Registry)}


def available_backends(device: DeviceLike | None = None) -> list[str]:
    """Return the names of the backends that run on `device`. None means the CPU or the current GPU."""
    devices = {resolve_device(device), resolve_device("cpu" if device is None else device)}
    return sorted({name for each in devices for name in load_backends(describe_device(each))})


def _precedence(entry: EntryPoint) -> tuple[bool, str, str]:
    """Return the sort key that decides which of two backends keeps a contested name. Built-in ones come first."""
    return not entry.value.startswith("infiniops_backends."), entry.name, entry.value


def _faults(registry: Registry) -> Iterator[str]:
    """Yield the mistakes that would break other backends' calls, or silently leave a kernel unused."""
    for operator, found in registry.implementations.items():
        if operator not in OPERATORS:
            yield unknown("operator", operator, OPERATORS)
        if not isinstance(found, Implementation):
            yield f"{operator} must be an Implementation, got {found!r:.100}"
        if found.run is not None and found.plan is not None:
            yield f"{operator} must have a run or a plan, not both"
        for name in ("run" if found.plan is None else "plan", "rank", "declines"):
            if not callable(getattr(found, name)):
                yield f"the {name} of {operator} must be a function, got {brief(getattr(found, name))}"
    for options in (registry.options, *(each.options for each in registry.implementations.values())):
        if not isinstance(options, set | frozenset):
            yield f"options must be a set, such as ACT_ORDER | INT8_ACTIVATIONS, got {brief(options)}"
    if not isinstance(registry.layouts, tuple | list) or not all(isinstance(each, Layout) for each in registry.layouts):
        yield f"layouts must be a tuple of Layouts, got {brief(registry.layouts)}"
    names = (*(layout.name for layout in registry.layouts), PLAIN)
    if len(set(names)) < len(names):
        yield f"each layout needs a name of its own, and not {PLAIN!r}, got {names[:-1]}"
    for layout in registry.layouts:
        if isinstance(layout.schemes, str):
            yield f"the schemes of the layout {layout.name!r} must be a tuple, got {layout.schemes!r}"
        for operator in sorted(layout.readers):
            if layout.name not in set(getattr(registry.implementations.get(operator), "layouts", ())):
                read = (*(each.name for each in registry.layouts if operator in each.readers), PLAIN)
                yield f"it needs an Implementation of {operator} with layouts={read}"


def _layout_clashes(registry: Registry, entry: EntryPoint, device: Device) -> Iterator[str]:
    """Yield the clashes of layout names. A weight knows its layout only by name, so a kernel would misread it."""
    for layout in registry.layouts:
        for name, other in installed_backends().items():
            found = load_backend(name, device) if _precedence(other) < _precedence(entry) else None
            if isinstance(found, Registry) and any(each.name == layout.name for each in found.layouts):
                yield f"the backend {name} already has a layout named {layout.name!r}"
