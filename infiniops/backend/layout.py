"""A backend's own arrangement of a weight in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..device import Device


@dataclass(frozen=True)
class Layout:
    """A lossless arrangement of a 4-bit weight. Both directions take one with no order, and return (codes, scales,
    zeros)."""

    name: str
    pack: Callable[[Any], tuple[Tensor, Tensor, Tensor]]
    unpack: Callable[[Any], tuple[Tensor, Tensor, Tensor]]
    suits: Callable[[Device], bool] = lambda device: True
