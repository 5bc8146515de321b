"""The 8-bit weights whose GEMMs leave the activations in floating point: `w8a16` and `fp8a16`."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..backend import ACT_ORDER, PLAIN, Call
from ..device import Device
from ..utils.slices import take
from .eight_bit import FP8Weight
from .integer import IntegerWeight
from .packable import PackableWeight


@dataclass(frozen=True, eq=False)
class W8Weight(IntegerWeight):
    """As `W4Weight`, with a byte for each code. `code - zero` may exceed the range of int8.

    codes   uint8   [N, K']
    scales  float32 [N, groups]
    zeros   uint8   [N, groups]    128 when symmetric
    """

    scheme = "w8a16"
    bits = 8

    @staticmethod
    def _pack_codes(codes: Tensor) -> Tensor:
        return codes.to(torch.uint8, copy=True, memory_format=torch.contiguous_format)

    def stored_codes(self) -> Tensor:
        return self.codes

    def _decode_call(self, device: Device) -> Call:
        call = super()._decode_call(device)
        return call if self.order is None else call._replace(options=call.options | ACT_ORDER)


@dataclass(frozen=True, eq=False)
class FP8A16Weight(PackableWeight):
    """A weight `codes * scales`, rounded as an `fp8` one is.

    codes   fp8 (E4M3) [N, K]
    scales  float32    [N]
    """

    scheme = "fp8a16"

    codes: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    shape: tuple[int, ...]
    layout: str = PLAIN

    @classmethod
    def _quantize(cls, matrix: Tensor, group_size: int, symmetric: bool) -> Self:
        rounded = FP8Weight._quantize(matrix, group_size, symmetric)
        return cls(rounded.packed, rounded.scale, rounded.shape)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.codes.to(dtype).mul_(self.scales[:, None])

    def _slice(self, dim: int, part: slice) -> Self:
        codes, scales = take(self.codes, dim, part), self.scales[part] if dim == 0 else self.scales
        return replace(self, codes=codes, scales=scales, shape=tuple(codes.shape))
