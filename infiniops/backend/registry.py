"""How a backend lists its implementations, and says which devices and calls they accept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..device import Device
from .call import Attention, CacheWrite, Call
from .layout import Layout
from .options import NO_OPTIONS
from .weight import PLAIN

# Ranks. Of the implementations that accept a call, the highest runs.
BASELINE, GENERAL, TUNED = 0, 10, 20


@dataclass(frozen=True)
class Implementation:
    """One backend's way to compute one operator. It has either a `run` or a `plan`."""

    run: Callable[..., None] | None = None
    """`run(call, operands, *outputs)` fills the outputs, which are contiguous and overlap no operand."""
    rank: Callable[[Call], int] = lambda call: GENERAL
    declines: Callable[[Call], str | None] = lambda call: None
    """Says why it cannot serve a call, or returns None."""
    layouts: tuple[str, ...] = (PLAIN,)
    """The weight layouts that it reads. For any other it gets a plain copy."""
    options: frozenset[str] = NO_OPTIONS
    """The options that it serves. A call with any other is declined for it, so that no new option can be ignored."""
    plan: Callable[..., None] | None = None
    """`plan(plan, call, operands, *outputs)` adds the launches that would fill the outputs to a `Plan`."""


@dataclass(frozen=True)
class Registry:
    """A backend's implementations, by operator name, and its layouts, best first."""

    implementations: Mapping[str, Implementation]
    layouts: tuple[Layout, ...] = ()
    options: frozenset[str] = NO_OPTIONS
    """Options that every one of its implementations serves, besides its own."""

    def options_of(self, operator: str) -> frozenset[str]:
        return self.options | self.implementations[operator].options


@dataclass(frozen=True)
class Backend:
    """What an entry point names. It is cheap to import: the kernels are imported only for a device that it accepts."""

    module: str
    """The module that holds its `REGISTRY`."""
    declines: Callable[[Device], str | None] = lambda device: None
    """Says why it cannot run on a device, or returns None."""


def needs_ampere(device: Device) -> str | None:
    """A `Backend.declines` for kernels written for NVIDIA's GPUs from sm_80 on."""
    if device.vendor != "nvidia":
        return "runs only on an NVIDIA GPU"
    return None if device.architecture >= 80 else f"needs sm_80 or later, not sm_{device.architecture}"


def needs_a_block_a_row(call: Call) -> str | None:
    """An `Implementation.declines` for kernels that launch a block for each token, or for each of its heads."""
    match call.problem:
        case Attention(heads=heads) | CacheWrite(kv_heads=heads):
            blocks = call.rows * heads
        case _:
            blocks = call.rows
    return "more than 2^30 rows or heads could outgrow the grid" if blocks > 2**30 else None
