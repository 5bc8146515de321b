"""Between numbers and 8-bit codes. Triton has no fp8 below sm_89, so there, and in every store, it goes as bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device
from infiniops.utils.checks import FP8


def loadable(tensor: Tensor, device: Device) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not device.has_fp8 else tensor


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What a `loadable` tensor holds, in a dtype that is exact for it."""
    if x.dtype == tl.uint8:
        x = decode_fp8(x)
    return x if x.dtype == DTYPE else x.to(tl.float32).to(DTYPE)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """Moved into fp16's fields, a number is 256 times too small. Only NaN, all ones, carries out when 1 is added."""
    high = codes.to(tl.uint16) << 8
    magnitude = high >> 1 & 0x3F80
    return (high & 0x8000 | magnitude | (magnitude + 0x80) & 0x4000).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN is on top: it must reach the scale."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def round_to_int8(steps: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds half to even and leaves the integer in the lowest bits. NaN becomes 0."""
    shifted = tl.minimum(tl.maximum(steps, -512.0), 512.0) + 12582912.0
    code = shifted.to(tl.int32, bitcast=True) - 0x4B400000 + offset
    return tl.where(steps == steps, tl.minimum(tl.maximum(code, -128), 127), 0)


@triton.jit
def round_to_fp8(steps: tl.tensor) -> tl.tensor:
    """The bits of the nearest e4m3 number. Triton's own cast needs sm_89, and its interpreter rounds wrongly."""
    magnitude = tl.minimum(tl.abs(steps), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # Drop 20 bits, half to even; rebias.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # The last place of 2^14 is 2^-9.
    code = tl.where(steps == steps, tl.where(magnitude < 2.0**-6, subnormal, normal), 0x7F)
    return (code | steps.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
