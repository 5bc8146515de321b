"""Conversions between floating-point numbers and int8 or fp8 codes.

Triton has no fp8 type below sm_89, so there fp8 is loaded as bytes and decoded in software. Stores always use bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infiniops.backend import Device
from infiniops.utils.checks import FP8


def loadable(tensor: Tensor, device: Device) -> Tensor:
    """Return the tensor, viewed as bytes if it is fp8 and the device has no fp8 instructions."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and not device.has_fp8 else tensor


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr = False) -> tl.tensor:
    """Convert a `loadable` tensor's values to `DTYPE`, which must hold them exactly. `PTX` allows NVIDIA's assembly."""
    if x.dtype == tl.uint8:
        x = decode_fp8(x)
    if tl.float16 == DTYPE and x.dtype == tl.int8:
        x = _int8_to_float16(x, PTX)
    elif tl.float16 == DTYPE:
        x = x.to(DTYPE)
    return x if x.dtype == DTYPE else x.to(tl.float32).to(DTYPE)


@triton.jit
def _int8_to_float16(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Put the codes in the low bits of the magic number 1152, whose last place is 1. That spares a slow conversion."""
    if PTX:  # Left to itself, the compiler would take the four bytes of a register apart.
        PERMUTE: tl.constexpr = """{
            .reg .b32 biased;
            xor.b32 biased, $2, 0x80808080;
            prmt.b32 $0, biased, 0x64, 0x4140;
            prmt.b32 $1, biased, 0x64, 0x4342;
        }"""
        biased = tl.inline_asm_elementwise(PERMUTE, "=r,=r,r", [x], tl.float16, True, 4)
    else:
        biased = (x.to(tl.int16) + 0x6480).to(tl.float16, bitcast=True)
    return biased - tl.full((), 1152, tl.float16)


@triton.jit
def fit_float16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return rows of 16-bit floats as float16, and the power of two that is each row's unit.

    An element is exact unless it is below 2^-31 of its row's largest.
    """
    x = x.to(tl.float32)
    exponents = tl.maximum((tl.max(abs_bits(x), 1, keep_dims=True) >> 23) - 15, 1)
    inverse = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return (x * inverse).to(tl.float16), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """Decode e4m3 to float16 by moving its bits into float16's fields, where the number is 256 times too small.

    Only NaN, whose bits are all ones, carries when 1 is added. That carry completes float16's NaN exponent.
    """
    high = codes.to(tl.uint16) << 8
    magnitude = high >> 1 & 0x3F80
    return (high & 0x8000 | magnitude | (magnitude + 0x80) & 0x4000).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def abs_bits(x: tl.tensor) -> tl.tensor:
    """Return the bits of |x|, for an amax in integers. They keep their order, and NaN wins and so reaches the scale."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def round_to_int8(scaled: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Round, add `offset` and saturate. NaN becomes 0.

    Adding the magic number 1.5 * 2^23 rounds half to even, and leaves the integer in the lowest bits.
    """
    shifted = tl.minimum(tl.maximum(scaled, -512.0), 512.0) + 12582912.0
    code = shifted.to(tl.int32, bitcast=True) - 0x4B400000 + offset
    return tl.where(scaled == scaled, tl.minimum(tl.maximum(code, -128), 127), 0)


@triton.jit
def round_to_fp8(scaled: tl.tensor) -> tl.tensor:
    """Return the bits of the nearest e4m3 number. Triton's own cast needs sm_89, and its interpreter rounds wrongly."""
    magnitude = tl.minimum(tl.abs(scaled), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # Drop 20 bits, half to even; rebias.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15  # The last place of 2^14 is 2^-9.
    code = tl.where(scaled == scaled, tl.where(magnitude < 2.0**-6, subnormal, normal), 0x7F)
    return (code | scaled.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.int8)
