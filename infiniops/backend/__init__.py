"""What a backend hands to the front end. An entry point of the group `infiniops.backends` names a `Backend`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..device import Device
from .weight import PLAIN as PLAIN
from .weight import QuantizedWeight as QuantizedWeight

if TYPE_CHECKING:
    from ..formats.w4 import W4Weight

# Options that not every backend need know of. See `Registry.options`.
NO_OPTIONS: frozenset[str] = frozenset()
BLOCK_SCALES = frozenset({"block scales"})
ZERO_POINTS = frozenset({"activation zero points"})
ACT_ORDER = frozenset({"act-order"})
INT8_ACTIVATIONS = frozenset({"int8 activations"})
EIGHT_BIT_CACHE = frozenset({"8-bit caches"})
CACHE_SCALES = frozenset({"cache scales"})
SEVERAL_TOKENS = frozenset({"several query tokens"})
WINDOW = frozenset({"windows"})
SOFTCAP = frozenset({"soft caps"})
SINKS = frozenset({"sinks"})
ALIBI = frozenset({"ALiBi"})
LOG_SUM_EXP = frozenset({"return_lse"})
ATTENTION_OPTIONS = EIGHT_BIT_CACHE | CACHE_SCALES | SEVERAL_TOKENS | WINDOW | SOFTCAP | SINKS | ALIBI | LOG_SUM_EXP

# Ranks. Of the implementations that accept a call, the highest runs.
BASELINE, GENERAL, TUNED = 0, 10, 20


class Call(NamedTuple):
    """All that the choice of an implementation, and of its tiles, may depend on."""

    operator: str
    device: Device
    dtype: torch.dtype
    """Of the first operand."""
    rows: int
    """The tokens or sequences, rounded up to a power of two."""
    sizes: tuple[int, ...]
    """What a model fixes: (N, K) or (N, K, G) for a product, (K,) for a quantizer, (H, Hkv, D) or (Hkv, D)."""
    layout: str = PLAIN
    options: frozenset[str] = NO_OPTIONS


@dataclass(frozen=True)
class Implementation:
    """One backend's way to run one operator."""

    run: Callable[..., None]
    """`run(call, operands, *outputs)` fills the outputs, which are contiguous and overlap no operand."""
    rank: Callable[[Call], int] = lambda call: GENERAL
    declines: Callable[[Call], str | None] = lambda call: None
    """Says why it cannot serve a call, or returns None."""
    layouts: tuple[str, ...] = (PLAIN,)
    """The weight layouts that it reads. For any other it gets a plain copy."""


@dataclass(frozen=True)
class Layout:
    """A lossless arrangement of a 4-bit weight. Both directions take one with no order, and return (codes, scales,
    zeros)."""

    name: str
    pack: Callable[["W4Weight"], tuple[Tensor, Tensor, Tensor]]
    unpack: Callable[["W4Weight"], tuple[Tensor, Tensor, Tensor]]
    suits: Callable[[Device], bool] = lambda device: True


@dataclass(frozen=True)
class Registry:
    """A backend's implementations, by operator name, and its layouts, best first."""

    implementations: Mapping[str, Implementation]
    layouts: tuple[Layout, ...] = ()
    options: frozenset[str] = NO_OPTIONS
    """Those that it serves. A call with any other is declined for it, so that no backend can ignore a new option."""
    shows_launches: bool = False
    """Whether it keeps the rules of `infiniops/launches.py`, so that its launches may be repeated without it."""


@dataclass(frozen=True)
class Backend:
    """The cheap outside of a backend: its kernels are imported only for a device that it accepts."""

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
    heads = call.sizes[0] if call.operator in ("attention_decode", "write_kv_cache", "rotate_and_cache") else 1
    return "more than 2^30 rows or heads could outgrow the grid" if call.rows * heads > 2**30 else None
