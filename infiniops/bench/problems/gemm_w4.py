"""The product with a 4-bit weight."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...formats.nibbles import unpack_nibbles
from ...formats.w4 import W4Weight
from ...ops.linear_w4 import linear_w4
from ...runtime.dispatch import use_backend
from ...utils.arithmetic import ceil_div
from .problem import Entry, Problem
from .quantize import quantize_tokens


class GemmW4(Problem):
    """Tokens `x`, and a plain `weight` with zero points, in groups of 128."""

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
    ) -> None:
        super().__init__(device)
        self.m, self.n, self.k, self.activation = m, n, k, activation
        self.x = self._normal(m, k, dtype=dtype)
        weight = W4Weight.quantize(self._normal(n, k, dtype=torch.float32) / k**0.5, group_size=128)
        self.weight = replace(weight, order=self._shuffled(k)) if act_order else weight
        self.flops = 2 * m * n * k
        # The least that any library stores: the codes, and a 16-bit scale for each group.
        self.nbytes = ceil_div(n * k, 2) + 2 * self.weight.scales.numel() + m * (k + n) * self.x.itemsize

    def entry(self) -> Entry:
        return Entry(partial(linear_w4, self.x, activation=self.activation), (self.weight.prepack(),))

    def reference(self) -> Tensor:
        return self.exact_tokens() @ self.weight.dequantize().T

    def exact_tokens(self) -> Tensor:
        """float32 [M, K]: `x`, or what is left of it after quantizing."""
        with use_backend("reference"):
            return quantize_tokens(self.x, "w8a8").dequantize() if self.activation else self.x.float()

    def codes(self) -> Tensor:
        """uint8 [N, K]."""
        return unpack_nibbles(self.weight.codes)[:, : self.k].contiguous()

    def scales_and_offsets(self) -> tuple[Tensor, Tensor]:
        """bfloat16 [groups, N], for kernels that compute a weight as `(code - 8) * scale + offset`."""
        scales, offsets = self.weight.scales, (8 - self.weight.zeros.float()) * self.weight.scales
        return scales.T.bfloat16().contiguous(), offsets.T.bfloat16().contiguous()
