"""A backend's own arrangement of a weight in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..device import Device

W4_SCHEMES = ("w4a16", "w4a8")


@dataclass(frozen=True)
class Layout:
    """A lossless arrangement of a weight's tensors, with its inverse.

    `pack` and `unpack` each take one [N, K] weight, and return its tensors in the order of its fields, without those in
    its `shared_fields`. For a `W4Weight`, which comes with no order, they are (codes, scales, zeros).
    """

    name: str
    pack: Callable[[Any], Sequence[Tensor]]
    unpack: Callable[[Any], Sequence[Tensor]]
    suits: Callable[[Device], bool] = lambda device: True
    schemes: tuple[str, ...] = W4_SCHEMES
    """The schemes whose weights it packs."""
    narrow_scales: bool = False
    """Whether an integer weight's packed scales may be cast to a 16-bit dtype, which `unpack` and every reader take."""

    @property
    def readers(self) -> set[str]:
        """The operators that must read this layout. A stack of experts takes it only if `moe` reads it too."""
        return {"linear_w4" if scheme in W4_SCHEMES else "linear" for scheme in self.schemes}
