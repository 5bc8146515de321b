"""Argument checks, whose errors name the operator, the argument, what was expected and what was given."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
ACTIVATIONS = (torch.float16, torch.bfloat16, torch.float32)
FLOATS = (*ACTIVATIONS, torch.float64)
SCALES = (*FLOATS, FP8, torch.float8_e5m2, torch.float8_e8m0fnu)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)

Shape = tuple[int | str, ...]
"""A string stands for a size that may be anything."""


class Checks:
    """Checks one call. The first tensor that it sees fixes the device."""

    def __init__(self, operator: str) -> None:
        self.operator = operator
        self.device: torch.device | None = None

    def wrong(self, name: str, expected: str, got: object) -> str:
        return f"{self.operator}: {name} must be {expected}, got {got}"

    def dtype(self, name: str, dtype: torch.dtype, dtypes: Sequence[torch.dtype]) -> None:
        if dtype not in dtypes:
            raise TypeError(self.wrong(name, " or ".join(map(str, dtypes)), repr(dtype)))

    def on_device(self, name: str, device: torch.device) -> None:
        if self.device is None:
            self.device = device
        elif device != self.device:
            raise ValueError(self.wrong(name, f"on {self.device} like the arguments before it", device))

    def tensor(self, name: str, value: Tensor, dtypes: Sequence[torch.dtype], *shapes: Shape) -> None:
        """Check the type, dtype and device, and that the shape is one of `shapes`, if any are given."""
        if not isinstance(value, Tensor):
            raise TypeError(self.wrong(name, "a torch.Tensor", type(value).__name__))
        self.dtype(name, value.dtype, dtypes)
        self.on_device(name, value.device)
        if shapes and not fits(value, *shapes):
            raise ValueError(self.wrong(name, f"of shape {spell_shapes(shapes)}", list(value.shape)))

    def number(self, name: str, value: float, expected: str = "a float") -> float:
        return float(self._scalar(name, value, Real, expected))

    def integer(self, name: str, value: int) -> int:
        return int(self._scalar(name, value, Integral, "an int"))

    def _scalar(self, name: str, value: Any, kind: type, expected: str) -> Any:
        if isinstance(value, np.ndarray) and value.ndim == 0:  # This is how torch.compile presents a NumPy scalar.
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(self.wrong(name, expected, type(value).__name__))
        return value

    def within(self, name: str, values: Tensor, count: int) -> None:
        """Check that integers lie in `range(count)`. This waits for the device, so it is not for operators."""
        if values.numel() and not values.is_meta:
            low, high = map(int, values.aminmax())
            if low < 0 or high >= count:
                raise ValueError(self.wrong(name, f"from 0 to {count - 1}", f"values from {low} to {high}"))

    def rows(self, name: str, value: Tensor, columns: int | None = None) -> Tensor:
        """Check activations [..., K] and return them as [M, K]."""
        self.tensor(name, value, ACTIVATIONS)
        shape = value.shape
        if not shape or (columns is not None and shape[-1] != columns):
            raise ValueError(self.wrong(name, f"of shape [..., {'K' if columns is None else columns}]", list(shape)))
        return value if len(shape) == 2 else value.reshape(math.prod(shape[:-1]), shape[-1])

    def scale(self, name: str, value: Tensor, count: int, *shapes: Shape) -> Tensor:
        """Check a scale of one element or of one of `shapes`, and return it as float32 [count]."""
        return self.vector(name, value, SCALES, torch.float32, count, *shapes)

    def vector(
        self, name: str, value: Tensor, dtypes: Sequence[torch.dtype], dtype: torch.dtype, count: int, *shapes: Shape
    ) -> Tensor:
        self.tensor(name, value, dtypes)
        if value.numel() != 1 and not fits(value, *shapes):
            expected = f"one element or of shape {spell_shapes(shapes)}" if shapes else "one element"
            raise ValueError(self.wrong(name, expected, list(value.shape)))
        value = value if value.dtype == dtype else value.to(dtype)
        return value if value.shape == (count,) else value.reshape(-1).expand(count)

    def bias(self, bias: Tensor | None, count: int) -> Tensor | None:
        if bias is None:
            return None
        self.tensor("bias", bias, FLOATS, (count,))
        return bias.float() if bias.dtype == torch.float64 else bias

    def out(self, out: Tensor | None, dtype: torch.dtype, shape: Shape) -> None:
        if out is not None:
            self.tensor("out", out, (dtype,), shape)
            self.writable("out", out)

    def writable(self, name: str, value: Tensor) -> None:
        if 0 in value.stride() and value.numel():
            for size, stride in zip(value.shape, value.stride(), strict=True):
                if size > 1 and stride == 0:
                    raise ValueError(self.wrong(name, "writable in every element", "an expanded view"))


def fits(value: Tensor, *shapes: Shape) -> bool:
    actual = value.shape
    for shape in shapes:
        if len(shape) == len(actual):
            for got, size in zip(actual, shape, strict=True):
                if not isinstance(size, str) and got != size:
                    break
            else:
                return True
    return False


def spell_shapes(shapes: Sequence[Shape]) -> str:
    return " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
