"""`infiniops check`."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from ..conformance import OPERATORS, SEEDS, ConformanceError, check_case, implements
from ..device import describe_device, resolve_device
from ..runtime.discovery import available_backends, load_backend, load_backends
from ..runtime.dispatch import BackendError, check_installed, forced_backend
from .options import refuse_meta


def check(
    backend: Annotated[
        str | None, typer.Option(help="Check only this backend. By default, all that run here are checked.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            help="The device to run on. The default is the GPU, for a backend that runs on it.", callback=refuse_meta
        ),
    ] = None,
    operator: Annotated[str | None, typer.Option(help="Check only this operator.")] = None,
    seed: Annotated[int | None, typer.Option(help="Run this one case of each operator.")] = None,
) -> None:
    """Run the conformance cases against float64."""
    failures = 0
    for name, where in _targets(backend or forced_backend(), device):
        for each in [operator] if operator else OPERATORS:
            failures += _check_operator(name, where, each, [*SEEDS] if seed is None else [seed])
    if failures:
        print(f"{failures} failed")
        raise typer.Exit(1)


def _targets(backend: str | None, device: str | None) -> list[tuple[str, torch.device]]:
    """Pair each backend to check with the first device that it runs on."""
    devices = [resolve_device(device)] if device else [resolve_device(None), torch.device("cpu")]
    device_of = {name: where for where in reversed(devices) for name in available_backends(where)}
    if backend is None:
        return sorted(device_of.items())
    check_installed(backend, "--backend")
    if backend not in device_of:
        reason = load_backend(backend, describe_device(devices[0]))
        raise BackendError(f"the backend {backend!r} cannot run on this machine's {devices[0]}: it {reason}")
    return [(backend, device_of[backend])]


def _check_operator(backend: str, device: torch.device, operator: str, seeds: list[int]) -> int:
    label, console = f"{backend} on {device}: {operator}", Console(stderr=True)
    if operator in OPERATORS and not implements(load_backends(describe_device(device))[backend], operator):
        print(f"{label}: not implemented")
        return 0
    failures: list[ConformanceError] = []
    declined: list[BaseException] = []
    for seed in track(seeds, label, console=console, transient=True, disable=not console.is_terminal):
        try:
            check_case(operator, seed, backend, device)
        except BackendError as refusal:
            declined.append(refusal)
        except ConformanceError as failure:
            failures.append(failure)
    summary = f"{label}: {len(seeds) - len(failures) - len(declined)} of {len(seeds)} passed"
    print(f"{summary}, {len(declined)} declined ({declined[0]})" if declined else summary, *failures, sep="\n")
    return len(declined) if len(declined) == len(SEEDS) else len(failures)  # A backend must serve what it registers.
