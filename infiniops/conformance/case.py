"""A conformance case, and the comparison of its results with float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

OPERAND_ROUNDING = {torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8, torch.float32: 2.0**-10}
"""The relative error that tensor-core operands may bring to one term. float32 may round both factors to tf32."""

RMS_FRACTION = 0.6
"""Uniform errors have an RMS of 0.58 of their bound. A systematic error, such as truncation, has a larger one."""


class LayoutError(AssertionError):
    """A case cannot be made, because the backend's layout does not unpack to the weight that it packed."""


@dataclass(frozen=True)
class Expected:
    """One result: its exact values in float64, and how far each element may lie from them."""

    name: str
    dtype: torch.dtype
    exact: Tensor
    allowed: Tensor | float = 0.0

    @classmethod
    def rounded(cls, dtype: torch.dtype, exact: Tensor, slack: Tensor) -> "Expected":
        """Expect an output that is computed to within `slack` and then rounded once."""
        number = torch.finfo(dtype)
        return cls("out", dtype, exact, (exact.abs() + number.tiny) * number.eps / 2 + slack)

    def fault(self, result: Tensor) -> str | None:
        """Say what is wrong with a result, or return None."""
        if result.dtype != self.dtype or result.shape != self.exact.shape:
            return f"{self.name} is {result.dtype} {list(result.shape)}, not {self.dtype} {list(self.exact.shape)}"
        if not result.numel():
            return None
        got = result.cpu().double()
        same = (got == self.exact) | (got.isnan() & self.exact.isnan())
        ratios = ((got - self.exact).abs() / self.allowed).nan_to_num(torch.inf, torch.inf).where(~same, 0)
        off, rms = int((ratios > 1).sum()), float(ratios.square().mean().sqrt())
        rms_limit = RMS_FRACTION + 2 / math.sqrt(ratios.numel())  # The RMS of a small sample varies more.
        if not off and rms <= rms_limit:
            return None
        worst = tuple(map(int, torch.unravel_index(ratios.argmax(), ratios.shape)))
        return (
            f"{off} of {ratios.numel()} elements are off; the worst is {self.name}{list(worst)} = {got[worst]:.7g}, "
            f"not {self.exact[worst]:.7g} ({ratios[worst]:.3g} of its tolerance); "
            f"the RMS error is {rms / rms_limit:.3g} of its tolerance"
        )


@dataclass(frozen=True)
class Case:
    description: str
    run: Callable[[], tuple[Tensor, ...]]
    """Calls the operator. It may be called repeatedly, and captured in a CUDA graph."""
    expected: tuple[Expected, ...]
