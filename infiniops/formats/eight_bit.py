"""The int8 and fp8 weights whose GEMMs also quantize the activations: `w8a8`, `fp8` and `fp8_block`."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import QuantizedWeight
from ..utils.checks import FP8
from ..utils.slices import take
from .block_scales import BLOCK, count_blocks, spread
from .casts import LARGEST_CODE, SMALLEST_SCALE


@dataclass(frozen=True, eq=False)
class EightBitWeight(QuantizedWeight):
    """A weight `packed * scale`, with symmetric 8-bit codes and, unless a subclass differs, a scale for each output.

    packed  int8 or fp8 [N, K]
    scale   float32     [N]
    """

    code_dtype: ClassVar[torch.dtype]

    packed: Tensor = field(repr=False)
    scale: Tensor = field(repr=False)
    shape: tuple[int, ...]

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        matrix = matrix.float().contiguous()
        scale = (cls._absmax(matrix) / LARGEST_CODE[cls.code_dtype]).clamp(min=SMALLEST_SCALE)
        steps = matrix / cls._for_each_element(scale, matrix)
        codes = (steps.round_() if cls.code_dtype == torch.int8 else steps).to(cls.code_dtype)
        return cls(codes, scale, tuple(codes.shape))

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.packed.to(dtype).mul_(self._for_each_element(self.scale, self.packed))

    def _slice(self, dim: int, part: slice) -> Self:
        codes = take(self.packed, dim, part)
        return type(self)(codes, self._slice_scale(dim, part), tuple(codes.shape))

    @staticmethod
    def _absmax(matrix: Tensor) -> Tensor:
        return pad(matrix.abs(), (0, 1)).amax(dim=1)  # The padding lets K be 0.

    @staticmethod
    def _for_each_element(scale: Tensor, matrix: Tensor) -> Tensor:
        return scale[..., None]

    def _slice_scale(self, dim: int, part: slice) -> Tensor:
        return self.scale[part] if dim == 0 else self.scale


class Int8Weight(EightBitWeight):
    scheme = "w8a8"
    code_dtype = torch.int8


class FP8Weight(EightBitWeight):
    scheme = "fp8"
    code_dtype = FP8


class FP8BlockWeight(EightBitWeight):
    """Its `scale` is [ceil(N / 128), ceil(K / 128)], one for each block of 128 x 128."""

    scheme = "fp8_block"
    code_dtype = FP8
    block = (BLOCK, BLOCK)

    @staticmethod
    def _absmax(matrix: Tensor) -> Tensor:
        n, k = matrix.shape
        padded = pad(matrix.abs(), (0, -k % BLOCK, 0, -n % BLOCK))
        return padded.view(count_blocks(n), BLOCK, count_blocks(k), BLOCK).amax(dim=(1, 3))

    @staticmethod
    def _for_each_element(scale: Tensor, matrix: Tensor) -> Tensor:
        return spread(scale, *matrix.shape)

    def _slice_scale(self, dim: int, part: slice) -> Tensor:
        return take(self.scale, dim, slice(part.start // BLOCK, count_blocks(part.stop)))
