"""Finding the installed backends and importing them on first use."""

from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points

from .backend import Backend, Registry
from .device import Device, DeviceLike, describe_device, resolve_device


@cache
def installed_backends() -> dict[str, EntryPoint]:
    found = {entry.name: entry for entry in entry_points(group="infiniops.backends")}
    if not found:
        raise RuntimeError("no backend is registered: InfiniOps must be installed, as by `pip install .`")
    return dict(sorted(found.items()))


@cache
def load_backend(name: str, device: Device) -> Registry | str:
    """A backend's registry, or the reason that it has none for this device."""
    try:
        backend: Backend = installed_backends()[name].load()
        if reason := backend.declines(device):
            return reason
        registry = import_module(backend.module).REGISTRY
        return registry if isinstance(registry, Registry) else f"has a {backend.module}.REGISTRY that is no Registry"
    except Exception as error:  # One broken backend must leave the others working.
        return f"failed to import ({type(error).__name__}: {error})"


def load_backends(device: Device) -> dict[str, Registry]:
    """The backends that run on a device."""
    loaded = {name: load_backend(name, device) for name in installed_backends()}
    return {name: registry for name, registry in loaded.items() if isinstance(registry, Registry)}


def available_backends(device: DeviceLike | None = None) -> list[str]:
    """The names of the backends that run on `device`; for None, on the CPU or the current GPU."""
    devices = {resolve_device(device), resolve_device("cpu" if device is None else device)}
    return sorted({name for each in devices for name in load_backends(describe_device(each))})
