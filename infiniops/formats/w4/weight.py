"""The 4-bit weight."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...backend import ACT_ORDER, NO_OPTIONS, PLAIN, Call, Gemm
from ...device import Device
from ...utils.checks import Checks
from ..integer import IntegerWeight
from ..integer.awq_gptq import read_awq
from ..nibbles import pack_nibbles, unpack_nibbles


@dataclass(frozen=True, eq=False)
class W4Weight(IntegerWeight):
    """An [N, K] weight, `(code - zero) * scale`, with a scale and a zero for each group of a row's columns.

    Make one with `quantize`, `from_codes`, `from_awq` or `from_gptq`. It stores K' columns: K, unless an `order` has
    padding. The tensors are contiguous, with a leading E in a stack of experts. In the plain layout they are:

        codes   int32   [N, ceil(K' / 8)]    bits 4i to 4i + 3 of word c hold stored column 8c + i
        scales  float32 [N, groups]
        zeros   uint8   [N, groups]
    """

    scheme = "w4a16"
    bits = 4

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self:
        """From AWQ's GEMM format: int32 `qweight` [K, N/8] and `qzeros` [groups, N/8], and `scales` [groups, N]."""
        read = read_awq(Checks("W4Weight.from_awq"), qweight, qzeros, scales)
        return cls.from_codes(read.codes, read.scales, read.zeros, group_size=read.group_size)

    @staticmethod
    def _pack_codes(codes: Tensor) -> Tensor:
        return pack_nibbles(codes)

    def stored_codes(self) -> Tensor:
        return unpack_nibbles(self.codes)[..., : self.stored.shape[-1]]

    def _decode_call(self, device: Device) -> Call:
        options = NO_OPTIONS if self.order is None else ACT_ORDER
        return Call("linear_w4", device, torch.bfloat16, 1, Gemm(*self.stored.shape[-2:]), PLAIN, options)


class W4A8Weight(W4Weight):
    """The same storage, for which `linear` first quantizes each token to int8."""

    scheme = "w4a8"
