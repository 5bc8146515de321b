"""The int8 and fp8 GEMMs. A scheme is "w8a8", "fp8" or "fp8_block", as in `QuantizationConfig`."""

from functools import partial

import torch
from torch import Tensor

from ...backend import QuantizedWeight
from ...ops.grouped_scaled_mm import grouped_scaled_mm
from ...ops.linear_8bit import linear_fp8, linear_w8a8i8
from ...ops.scaled_mm import scaled_mm
from ...quantization.weights import quantize_weight
from ...runtime.dispatch import use_backend
from .problem import Entry, Problem
from .quantize import quantize_tokens


class Gemm8Bit(Problem):
    """`tokens` are the bfloat16 `x` quantized. `weight` and `weight_scale` are the codes and scales of `quantized`."""

    def __init__(
        self,
        device: torch.device,
        m: int,
        n: int,
        k: int,
        *,
        scheme: str,
        fast_accum: bool = False,
        symmetric: bool = True,
    ) -> None:
        super().__init__(device)
        self.m, self.n, self.k, self.scheme, self.fast_accum = m, n, k, scheme, fast_accum
        self.x = self._normal(m, k)
        with use_backend("reference"):
            self.tokens = quantize_tokens(self.x, scheme, symmetric)
        self.quantized = self._quantized_weight()
        self.weight, self.weight_scale = self.quantized.tensors.values()
        self.flops = 2 * m * n * k
        self.nbytes = self._input_bytes() + self._weight_bytes() + m * n * self.x.itemsize

    @property
    def blocked(self) -> bool:
        return self.scheme == "fp8_block"

    def entry(self) -> Entry:
        a, scale_a, zero_point = self.tokens

        def multiply(weight: Tensor, scale: Tensor) -> Tensor:
            return scaled_mm(a, weight.T, scale_a, scale.t(), zero_point_a=zero_point, fast_accum=self.fast_accum)

        return Entry(multiply, (self.weight, self.weight_scale))

    def reference(self) -> Tensor:
        return self.tokens.dequantize() @ self.quantized.dequantize().T

    def _quantized_weight(self) -> QuantizedWeight:
        return quantize_weight(self._normal(self.n, self.k, dtype=torch.float32) / self.k**0.5, self.scheme)

    def _input_bytes(self) -> int:
        return self.tokens.nbytes

    def _weight_bytes(self) -> int:
        return self.quantized.nbytes


class Linear8Bit(Gemm8Bit):
    """The GEMM, together with the quantization of `x`."""

    tolerance = 0.02  # A peer may round the tokens that lie halfway between two codes the other way.

    def entry(self) -> Entry:
        linear = linear_w8a8i8 if self.scheme == "w8a8" else partial(linear_fp8, fast_accum=self.fast_accum)
        return Entry(partial(linear, self.x), (self.weight, self.weight_scale))

    def _input_bytes(self) -> int:
        return self.x.nbytes


class GroupedGemm(Gemm8Bit):
    """Each group has a weight and its scales. The rows are split as evenly as they can be."""

    def __init__(self, device: torch.device, groups: int, m: int, n: int, k: int, *, scheme: str) -> None:
        self.sizes = [m // groups + (group < m % groups) for group in range(groups)]
        self.m_sizes = torch.tensor(self.sizes, device=device)
        super().__init__(device, m, n, k, scheme=scheme, fast_accum=scheme == "fp8")

    def entry(self) -> Entry:
        a, scale_a, _ = self.tokens

        def multiply(weights: Tensor, scales: Tensor) -> Tensor:
            scale_b = scales.mT if self.blocked else scales
            return grouped_scaled_mm(a, weights.mT, scale_a, scale_b, self.m_sizes, fast_accum=self.fast_accum)

        return Entry(multiply, (self.weight, self.weight_scale))

    def reference(self) -> Tensor:
        groups = enumerate(self.tokens.dequantize().split(self.sizes))
        return torch.cat([rows @ self.quantized.expert(group).dequantize().T for group, rows in groups])

    def _quantized_weight(self) -> QuantizedWeight:
        one_group = super()._quantized_weight
        stack: QuantizedWeight = QuantizedWeight.stack([one_group() for _ in self.sizes])
        return stack

    def _weight_bytes(self) -> int:
        return super()._weight_bytes() // len(self.sizes) * sum(size > 0 for size in self.sizes)
