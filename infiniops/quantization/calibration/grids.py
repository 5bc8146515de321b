"""The values that a 4-bit format can hold, and the search for each group's scale and zero point.

A grid is fixed before any column is rounded. Columns can then be visited in any order, and the result needs no `g_idx`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats.casts import SMALLEST_SCALE
from ...formats.fp4 import encode_e2m1
from ...formats.nibbles import pack_nibbles, pack_pairs

_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**18, 2**24
"""How many weights the search tries at once: few enough for a CPU's cache, and enough to hide a GPU's launches."""


class Grid(ABC):
    """The scales and zero points of a plain [N, K] weight. A value is `steps * scale`, where `snap` allows `steps`."""

    def __init__(self, weight: Any, symmetric: bool) -> None:
        self.weight, self.symmetric = weight, symmetric

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns in a group."""

    @abstractmethod
    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        """Return both as float32 [N, groups]. Every scale is positive."""

    @staticmethod
    @abstractmethod
    def snap(steps: Tensor, zeros: Tensor) -> Tensor:
        """Round multiples of the scale to the nearest that have a code. It may overwrite `steps`."""

    @abstractmethod
    def encode(self, steps: Tensor) -> Any:
        """Return the weight that has these snapped steps [N, K]."""

    @abstractmethod
    def _candidates(self) -> Iterator[dict[str, Tensor]]:
        """Yield other tensors for the weight's fields. Each may build on the best so far, which `weight` holds."""

    def search(self, matrix: Tensor, importance: Tensor) -> None:
        """Give each group the candidate with the least squared error, in which column j counts `importance[j]`."""
        least = self._errors(matrix, importance)
        for fields in self._candidates():
            errors = type(self)(replace(self.weight, **fields), self.symmetric)._errors(matrix, importance)
            best = {name: choose(errors < least, new, getattr(self.weight, name)) for name, new in fields.items()}
            self.weight, least = replace(self.weight, **best), least.fmin(errors)

    def _errors(self, matrix: Tensor, importance: Tensor) -> Tensor:
        def grouped(tensor: Tensor) -> Tensor:
            short = -tensor.shape[-1] % self.width
            return (pad(tensor, (0, short)) if short else tensor).reshape(*tensor.shape[:-1], -1, self.width)

        rows, errors = max(1, (_CHUNK_ON_CPU if matrix.is_cpu else _CHUNK_ON_GPU) // matrix.shape[1]), []
        for part, scales, zeros in zip(*(each.split(rows) for each in (matrix, *self.scales_and_zeros())), strict=True):
            steps = grouped(part) / scales[..., None]
            misses = self.snap(steps.clone(), zeros[..., None]).sub_(steps)
            errors.append(misses.square_().mul_(grouped(importance)).sum(dim=2) * scales.square())
        return torch.cat(errors)


class IntegerGrid(Grid):
    @property
    def width(self) -> int:
        return int(self.weight.group_width)

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        return self.weight.scales, self.weight.zeros.float()

    @staticmethod
    def snap(steps: Tensor, zeros: Tensor) -> Tensor:
        return steps.round_().add_(zeros).clamp_(0, 15).sub_(zeros)

    def encode(self, steps: Tensor) -> Any:
        groups = torch.arange(steps.shape[1], device=steps.device) // self.width
        return replace(self.weight, codes=pack_nibbles((steps + self.weight.zeros[:, groups]).byte()))

    def _candidates(self) -> Iterator[dict[str, Tensor]]:
        """Clip both ends of the range, then shift it, which clips one end more, and then refine the scale."""
        whole = self.weight.scales
        for share in (0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7):
            yield {"scales": (whole * share).clamp(min=SMALLEST_SCALE)}
        scales, zeros = self.scales_and_zeros()
        for shift in () if self.symmetric else (-1, 1):
            for share in (1, 0.96, 0.92):
                shifted = (zeros + shift).clamp(0, 15).byte()
                yield {"scales": (scales * share).clamp(min=SMALLEST_SCALE), "zeros": shifted}
        scales = self.weight.scales
        for share in (0.98, 0.99, 1.01, 1.02):
            yield {"scales": (scales * share).clamp(min=SMALLEST_SCALE)}


class FP4Grid(Grid):
    @property
    def width(self) -> int:
        return int(self.weight.block[1])

    def scales_and_zeros(self) -> tuple[Tensor, Tensor]:
        scales = self.weight.multipliers().clamp(min=SMALLEST_SCALE)
        return scales, torch.zeros_like(scales)

    @staticmethod
    def snap(steps: Tensor, zeros: Tensor) -> Tensor:
        """E2M1's spacing is half of the power of two below a value, and at least 1/2."""
        exponent = 0xFF << 23
        spacing = (steps.clamp_(-6, 6).view(torch.int32) & exponent).view(torch.float32).clamp_(min=1).mul_(0.5)
        return steps.div_(spacing).round_().mul_(spacing)

    def encode(self, steps: Tensor) -> Any:
        return replace(self.weight, codes=pack_pairs(encode_e2m1(steps)))

    def _candidates(self) -> Iterator[dict[str, Tensor]]:
        """Try the neighbors of each scale's byte. A larger scale can win too, as E2M1 is coarsest from 4 to 6."""
        scales = self.weight.scales
        shifts, largest = ((-1, 1), 252) if self.weight.scheme == "mxfp4" else ((-2, -1, 1, 2, 3, 4, 5, 6), 126)
        for shift in shifts:
            yield {"scales": (scales.view(torch.uint8).int() + shift).clamp(1, largest).byte().view(scales.dtype)}


GRIDS: dict[str, type[Grid]] = {"w4a16": IntegerGrid, "w4a8": IntegerGrid, "mxfp4": FP4Grid, "nvfp4": FP4Grid}
"""The schemes that can be calibrated."""


def choose(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`torch.where`, for fp8 too."""
    raw = torch.uint8 if first.itemsize == 1 else first.dtype
    return torch.where(condition, first.view(raw), second.view(raw)).view(first.dtype)
