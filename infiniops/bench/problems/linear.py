"""A linear layer with a weight of any scheme."""

from functools import partial

import torch
from torch import Tensor

from ...formats.schemes import QUANTIZED_ACTIVATIONS
from ...ops.linear import linear
from ...quantization.weights import quantize_weight
from ...runtime.dispatch import use_backend
from .problem import Entry, Problem
from .quantize import quantize_tokens


class Linear(Problem):
    """The activations `x`, and a plain `weight` that is quantized by the scheme's preset."""

    def __init__(
        self, device: torch.device, scheme: str, m: int, n: int, k: int, *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__(device)
        self.m, self.n, self.k = m, n, k
        self.x = self._normal(m, k, dtype=dtype)
        self.weight = quantize_weight(self._normal(n, k, dtype=torch.float32) / k**0.5, scheme)
        self.flops = 2 * m * n * k
        self.nbytes = self._weight_bytes() + m * (k + n) * self.x.itemsize

    def entry(self) -> Entry:
        return Entry(partial(linear, self.x), (self.weight.prepack(),))

    def reference(self) -> Tensor:
        return self.exact_tokens() @ self.weight.dequantize().T

    def exact_tokens(self) -> Tensor:
        """Return `x` in float32, after quantizing and dequantizing it if the scheme quantizes activations."""
        if self.weight.scheme not in QUANTIZED_ACTIVATIONS:
            return self.x.float()
        with use_backend("reference"):
            return quantize_tokens(self.x, self.weight.scheme).dequantize()

    def _weight_bytes(self) -> int:
        return self.weight.nbytes
