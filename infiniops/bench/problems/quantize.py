"""Quantizing activations."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.block_scales import BLOCK, spread
from ...formats.schemes import QUANTIZED_ACTIVATIONS
from ...ops.quantize import quantize_fp8, quantize_int8
from ...runtime.dispatch import use_backend
from .problem import Entry, Problem


class Tokens(NamedTuple):
    codes: Tensor
    """The shape is [M, K]."""
    scale: Tensor
    """The shape is [M, 1], or [M, ceil(K/128)] for block scales."""
    zero_point: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self if each is not None)

    def dequantize(self) -> Tensor:
        codes = self.codes.float() if self.zero_point is None else self.codes.float() - self.zero_point
        return codes * (self.scale if self.scale.shape[1] == 1 else spread(self.scale, codes.shape[1]))


def quantize_tokens(x: Tensor, scheme: str, symmetric: bool = True) -> Tokens:
    code, blocked = QUANTIZED_ACTIVATIONS[scheme]
    if code == torch.int8:
        return Tokens(*quantize_int8(x, symmetric=symmetric))
    return Tokens(*quantize_fp8(x, block=BLOCK if blocked else None))


class Quantization(Problem):
    def __init__(self, device: torch.device, m: int, k: int, *, scheme: str) -> None:
        super().__init__(device)
        self.x, self.scheme = self._normal(m, k), scheme
        with use_backend("reference"):
            self.tokens = quantize_tokens(self.x, scheme)
        self.nbytes = self.x.nbytes + self.tokens.nbytes

    def entry(self) -> Entry:
        return Entry(lambda x: quantize_tokens(x, self.scheme), (self.x,), Tokens.dequantize)

    def reference(self) -> Tensor:
        return self.tokens.dequantize()
