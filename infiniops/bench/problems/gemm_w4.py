"""The GEMM with a 4-bit weight, and its operands in the forms that other libraries take."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...formats.nibbles import unpack_nibbles
from ...formats.w4 import W4Weight
from ...ops.linear_w4 import linear_w4
from ...utils.arithmetic import ceil_div
from .linear import Linear
from .problem import Entry

ZERO_POINT = 8


class GemmW4(Linear):
    """The weight has groups of 128, and the call goes straight to `linear_w4`.

    It is symmetric, so that a peer may run its faster kernel without zero points. Ours reads them in any case.
    """

    weight: W4Weight

    def __init__(
        self,
        device: torch.device,
        m: int,
        n: int,
        k: int,
        *,
        dtype: torch.dtype = torch.bfloat16,
        act_order: bool = False,
        activation: str | None = None,
        scale_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(device, "w4a8" if activation else "w4a16", m, n, k, dtype=dtype)
        self.activation, self.scale_dtype = activation, scale_dtype
        scales = self.weight.scales.to(scale_dtype).float()
        self.weight = replace(self.weight, scales=scales, zeros=torch.full_like(self.weight.zeros, ZERO_POINT))
        if act_order:
            self.weight = replace(self.weight, order=self._shuffled(k))

    def entry(self) -> Entry:
        return Entry(partial(linear_w4, self.x, activation=self.activation), (self.weight.prepack(self.scale_dtype),))

    def codes(self) -> Tensor:
        """Return the codes as uint8 [N, K]."""
        return unpack_nibbles(self.weight.codes)[:, : self.k].contiguous()

    def scales(self) -> Tensor:
        """Return the scales as bfloat16 [groups, N]."""
        return self.weight.scales.T.bfloat16().contiguous()

    def _weight_bytes(self) -> int:
        """Count the least that any library stores: the codes, and a 16-bit scale for each group."""
        return ceil_div(self.n * self.k, 2) + 2 * self.weight.scales.numel()
