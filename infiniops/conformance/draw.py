"""Seeded sizes, values and awkward views. Values are drawn on the CPU, so a seed means the same on every device."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..utils.arithmetic import ceil_div
from ..utils.checks import ACTIVATIONS
from .case import Case, Expected

T = TypeVar("T")

_FAR_BYTES = 9 * 2**29
"""The distance from the first row of a far operand to its last, which is past 2^31 elements and past 2^32 bytes."""


class Draw:
    """The random choices of one case, which are recorded as its description."""

    def __init__(self, name: str, device: torch.device, far: str | None = None) -> None:
        """`far` names an operand whose rows `place` spreads far apart. It becomes None once that is done."""
        self.device, self.far = device, far
        self._random = random.Random(name)
        self._generator = torch.Generator().manual_seed(self._random.getrandbits(63))
        self._notes: list[str] = []

    def case(self, run: Callable[[], tuple[Tensor, ...]], *expected: Expected) -> Case:
        return Case(", ".join(self._notes), run, expected)

    def note(self, name: str, value: T) -> T:
        """Make a value part of the case's description."""
        self._notes.append(f"{name}={str(value).removeprefix('torch.')}")
        return value

    def pick(self, name: str, *options: T) -> T:
        return self.note(name, self._random.choice(options))

    def sometimes(self, name: str, chance: float) -> bool:
        return self._random.random() < chance and self.note(name, True)

    def size(self, name: str, usual: tuple[T, ...], awkward: tuple[T, ...]) -> T:
        return self.pick(name, *(usual if self._random.random() < 0.65 else awkward))

    def dtype(self) -> torch.dtype:
        return self.pick("dtype", *ACTIVATIONS)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Draw integers from `low` to `high`, both included."""
        return torch.randint(low, high + 1, shape, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def scales(self, typical: float, *shape: int) -> Tensor:
        """Draw scales that all differ, so that one taken from the wrong row or group changes the result."""
        return typical * 2 ** self.normal(*shape).clamp(-3, 3)

    def activations(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """Draw rows of different magnitudes. Sometimes one is all zeros, or holds a NaN that must stay in its row."""
        x = self.normal(rows, columns) * self.scales(1, rows, 1)
        if x.numel() and self.sometimes("zero_row", 0.1):
            x[self._random.randrange(rows)] = 0
        if x.numel() and self.sometimes("nan_row", 0.1):
            x[self._random.randrange(rows), self._random.randrange(columns)] = torch.nan
        return x.to(dtype)

    def place(self, name: str, tensor: Tensor, chance: float = 0.12) -> Tensor:
        """Put a tensor on the device, with probability `chance` as a strided or misaligned view of poisoned memory."""
        if name == self.far and tensor.numel() and tensor.itemsize <= 2 and len(tensor) >= 4 and tensor.ndim > 1:
            self.far = None
            self.note(name, "far")
            return _far_apart(tensor, self.device)
        if not tensor.ndim or self._random.random() >= chance:
            return tensor.to(self.device, copy=True)
        *outer, last = tensor.shape
        poison = torch.nan if tensor.is_floating_point() else 111

        def poisoned(*shape: int) -> Tensor:
            return torch.full(shape, poison).to(self.device, tensor.dtype)

        views: dict[str, Callable[[], Tensor]] = {
            "misaligned": lambda: poisoned(tensor.numel() + 1)[1:].view(tensor.shape),
            "strided": lambda: poisoned(*outer, 2 * last)[..., ::2],
            "padded": lambda: poisoned(*outer, last + 20)[..., 4 : last + 4],
            "transposed": lambda: poisoned(last, *outer).movedim(0, -1),
        }
        return views[self.pick(name, *views)]().copy_(tensor)

    def into(self, operator: Callable[[Tensor | None], Any], like: Expected) -> Callable[[], tuple[Tensor, ...]]:
        """Make a case's `run`. Sometimes it passes an `out=` full of NaN, which receives the first result."""
        if not self.sometimes("out", 0.25):
            return lambda: _results(operator(None))
        out = self.place("out", torch.zeros(like.exact.shape, dtype=like.dtype), chance=0.4)

        def run() -> tuple[Tensor, ...]:
            return (out, *_results(operator(out.fill_(torch.nan)))[1:])

        return run


def _far_apart(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a tensor whose strides fit in 32 bits and whose offsets do not. A CPU commits no memory for the gaps."""
    stride = 256 * ceil_div(_FAR_BYTES, 256 * tensor.itemsize * (len(tensor) - 1))  # Aligned, for the fast paths.
    strides = (stride, *tensor.new_empty(tensor.shape[1:]).stride())
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)


def _results(returned: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return returned if isinstance(returned, tuple) else (returned,)
