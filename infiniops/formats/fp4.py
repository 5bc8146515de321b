"""The FP4 weights, `mxfp4` and `nvfp4`: E2M1 codes with a scale for each short block of a row.

An E2M1 code has its sign in bit 3, and bits 0 to 2 select one of `E2M1_MAGNITUDES`.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import PLAIN
from ..utils.arithmetic import ceil_div
from ..utils.checks import FP8
from .casts import LARGEST_CODE, SMALLEST_SCALE, saturate
from .nibbles import pack_pairs, unpack_pairs
from .packable import PackableWeight

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST = 6
_ROUNDS_TO_LARGEST = 7
"""E2M1's next value would be 8, so clamping a smaller magnitude than this to 6 is still rounding to nearest."""


def encode_e2m1(values: Tensor) -> Tensor:
    """Round half to even, to a uint8 code for each value. The step is 1/2 up to 2, then 1 up to 4, then 2."""
    size = values.abs()
    codes = (size * 2).round_().minimum(size.round().add_(2)).minimum((size / 2).round_().add_(4))
    return codes.clamp_(max=7).byte() | values.signbit().byte() << 3


def decode_e2m1(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Move each code's bits to their places in an E4M3 byte, which then holds 2^-6 times its value."""
    return ((codes & 8) << 4 | (codes & 7) << 2).view(FP8).to(dtype).mul_(64)


class FP4Weight(PackableWeight):
    """The base of both formats. The last block of a row may be short.

    codes   uint8 [N, ceil(K / 2)]    byte j holds input 2j in its low nibble, and input 2j + 1 in its high one
    scales        [N, blocks]
    """

    codes: Tensor
    scales: Tensor
    layout: str

    @abstractmethod
    def multipliers(self) -> Tensor:
        """What each block's E2M1 values are multiplied by, as float32 [N, blocks]."""

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        k = self.shape[1]
        multipliers = self.multipliers().repeat_interleave(self.block[1], dim=1)[:, :k]
        return decode_e2m1(unpack_pairs(self.codes)[:, :k], dtype).mul_(multipliers)

    def _slice(self, dim: int, part: slice) -> Self:
        (n, k), size, width = self.shape, part.stop - part.start, self.block[1]
        if dim == 0:
            return self.map_tensors(lambda tensor: tensor[part])._with(shape=(size, k))
        scales = self.scales[:, part.start // width : ceil_div(part.stop, width)]
        return self._with(codes=pack_pairs(unpack_pairs(self.codes)[:, part]), scales=scales, shape=(n, size))

    @classmethod
    def _blocks(cls, matrix: Tensor) -> Tensor:
        """The matrix as float32 [N, blocks, width], padded with zeros."""
        k, width = matrix.shape[1], cls.block[1]
        return pad(matrix.float(), (0, -k % width)).contiguous().view(len(matrix), ceil_div(k, width), width)

    def _rounding(self, blocks: Tensor) -> Self:
        """The weight that has this one's scales, and the codes nearest to `blocks`."""
        multipliers = self.multipliers()[..., None]
        codes = encode_e2m1(blocks / multipliers.where(multipliers > 0, 1))
        return self._with(codes=pack_pairs(codes.flatten(1)[:, : self.shape[1]]))


@dataclass(frozen=True, eq=False)
class MXFP4Weight(FP4Weight):
    """A weight `e2m1(code) * 2 ** (scale - 127)`. `scales` is uint8 [N, ceil(K / 32)], in E8M0, where 255 is NaN."""

    scheme = "mxfp4"
    block = (1, 32)

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    shape: tuple[int, ...]
    layout: str = PLAIN

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        """Take the power of two that puts a block's absmax in [3.5, 7), as compressed-tensors does.

        Adding a quarter to float32's mantissa carries into the exponent from 7 on. The limits keep the scale a normal
        number, and six times it finite.
        """
        blocks = cls._blocks(matrix)
        exponents = (blocks.abs().amax(dim=2).view(torch.int32) + 2**21) >> 23
        scales = (exponents - 2).clamp(1, 252).byte()
        return cls(scales.new_empty(0), scales, tuple(matrix.shape))._rounding(blocks)

    def multipliers(self) -> Tensor:
        return self.scales.view(torch.float8_e8m0fnu).float()


@dataclass(frozen=True, eq=False)
class NVFP4Weight(FP4Weight):
    """A weight `e2m1(code) * (scale * global_scale)`. `scales` is fp8 (E4M3) [N, ceil(K / 16)]."""

    scheme = "nvfp4"
    block = (1, 16)

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    global_scales: Tensor = field(repr=False)
    """float32 [N]. A matrix has one, which each output repeats so that concatenating matrices changes no value."""
    shape: tuple[int, ...]
    layout: str = PLAIN

    @classmethod
    def _quantize_matrix(cls, matrix: Tensor, group_size: int, symmetric: bool, device: torch.device | None) -> Self:
        global_scale = _global_scale(matrix).to(device)
        return cls.concat([cls._quantize_under(chunk, global_scale) for chunk in cls._chunks(matrix, device)])

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        return cls._quantize_under(matrix, _global_scale(matrix))

    @classmethod
    def _quantize_under(cls, matrix: Tensor, global_scale: Tensor) -> Self:
        """Round each block's absmax / 6 to nearest. A subnormal scale can round so far down that it takes the next."""
        blocks = cls._blocks(matrix)
        absmax = blocks.abs().amax(dim=2) / global_scale
        scales = saturate(absmax / absmax.new_full((1,), _LARGEST), FP8)
        scales = (scales.view(torch.uint8) + (absmax > _ROUNDS_TO_LARGEST * scales.float())).view(FP8)
        return cls(scales.new_empty(0), scales, global_scale.repeat(len(matrix)), tuple(matrix.shape))._rounding(blocks)

    def multipliers(self) -> Tensor:
        return self.scales.float() * self.global_scales[:, None]


def _global_scale(matrix: Tensor) -> Tensor:
    """The smallest power of two under which the largest block's scale fits E4M3, as float32 [1].

    vLLM keeps one global scale for the projections that it fuses. Powers of two let a writer give them a common one
    with no change to any weight, and have exact reciprocals, which is what compressed-tensors stores.
    """
    absmax = torch.maximum(-matrix.amin(), matrix.amax()).float() if matrix.numel() else matrix.new_zeros(()).float()
    least = (absmax.reshape(1) / absmax.new_full((1,), _LARGEST * LARGEST_CODE[FP8])).clamp(min=SMALLEST_SCALE)
    mantissa = 2**23 - 1
    return ((least.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)
