"""Float32 vectors: conversions from and to the narrower types, and the functions that LLVM would not vectorize."""

from math import factorial, log, nan

import torch

from infiniops.utils.checks import FP8

from .instructions import float_function, multiply_add
from .vectors import F16, F32, I8, I16, I32, Value, clamp, constant, maximum, minimum, target, where

STORAGE = {torch.float32: F32, torch.bfloat16: I16, torch.float16: I16, FP8: I8, torch.int8: I8}
"""The element type that holds each dtype's bits."""

E4M3_AS_HALF = 2.0**-8
"""The ratio of `e4m3_as_half`'s result to the true value."""

LOWEST = torch.finfo(torch.float32).min

_ROUNDER = 1.5 * 2**23
"""Adding this to a number below 2^22 rounds it half to even, and leaves the integer in the sum's low bits."""
_SIGN = -(2**31)
_EXP2 = {
    3: [1, 0.693282928, 0.24221096, 0.0550089286],
    5: [1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269],
}
"""Minimax polynomials for 2^x from -0.5 to 0.5, by their degree. Their relative errors are 1e-4 and 1e-7."""


def widen(stored: Value, dtype: torch.dtype) -> Value:
    """Convert a dtype's `STORAGE` to float32, exactly."""
    if dtype == torch.bfloat16:
        return (stored.to(I32) << 16).view(F32)
    if dtype == FP8:
        return widen(e4m3_as_half(stored.to(I16) << 8), torch.float16) * (1 / E4M3_AS_HALF)
    if dtype != torch.float16:
        return stored.to(F32)
    if target().family:
        return stored.view(F16).to(F32)
    size = stored.to(I32) & 0x7FFF
    moved = where(size < 0x7C00, (size << 13) + (112 << 23), size << 13 | 0x7F800000).view(F32)
    return _with_sign(where(size < 0x400, size.to(F32) * 2.0**-24, moved), stored.to(I32))


def narrow(x: Value, dtype: torch.dtype) -> Value:
    """Round half to even, to a dtype's `STORAGE`. The 8-bit dtypes saturate, and a NaN becomes 0 in int8."""
    if dtype == torch.float32:
        return x
    if dtype == torch.int8:
        return to_integer(clamp(where(is_nan(x), 0, x), -128, 127)).to(I8)
    if dtype == torch.bfloat16:
        word = x.view(I32)
        return where(is_nan(x), 0x7FC0, (word + 0x7FFF + (word >> 16 & 1)) >> 16).to(I16)
    if dtype == FP8:
        code = where(is_nan(x), 0x7F, _small_float(minimum(absolute(x), 448), mantissa=3, bias=7))
        return (code | x.view(I32) >> 24 & 0x80).to(I8)
    if target().family:
        return x.to(F16).view(I16)
    code = where(is_nan(x), 0x7E00, _small_float(minimum(absolute(x), 65536), mantissa=10, bias=15))
    return (code | x.view(I32) >> 16 & 0x8000).to(I16)


def _small_float(size: Value, mantissa: int, bias: int) -> Value:
    """The code of the nearest magnitude in a float format with this many mantissa bits and this exponent bias."""
    word, dropped = size.view(I32), 23 - mantissa
    normal = (word - ((127 - bias) << 23) + (2 ** (dropped - 1) - 1) + (word >> dropped & 1)) >> dropped
    return where(size < 2.0 ** (1 - bias), to_integer(size * 2.0 ** (bias - 1 + mantissa)), normal)


def e4m3_as_half(high_bytes: Value) -> Value:
    """Move the E4M3 code in each 16-bit element's high byte to its place in a float16, where subnormals cost no time.

    Only a NaN has all seven bits set, so that adding one carries into float16's highest exponent bit.
    """
    moved = high_bytes >> 1 & ~0x407F
    return moved | (moved + 0x80) & 0x4000


def e8m0(codes: Value) -> Value:
    """2 to the power of `code - 127`, or NaN for 255."""
    exponents = codes.to(I32, signed=False)
    return where(exponents.equals(255), nan, maximum(exponents << 23, 1 << 22).view(F32))


def is_nan(x: Value) -> Value:
    return ~x.equals(x)


def absolute(x: Value) -> Value:
    return float_function("fabs", x)


def larger_magnitude(a: Value, b: Value) -> Value:
    """`max(a, |b|)`, for an `a` with no sign. Comparing the bits as integers keeps the order and a NaN in either."""
    return maximum(a.view(I32), b.view(I32) & ~_SIGN).view(F32)


def _with_sign(size: Value, signed: Value) -> Value:
    return (size.view(I32) | signed.view(I32) & _SIGN).view(F32)


def rounded(x: Value) -> Value:
    """Round half to even. The magnitude must be below 2^22, as it must for `to_integer`."""
    return x + _ROUNDER - _ROUNDER


def to_integer(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) - 0x4B400000


def exp(x: Value) -> Value:
    """e^x = 2^n e^r, with a series for the remainder r. Results below 2^-124 are 0, as subnormals are slow."""
    bounded = clamp(x, -86, 89)
    n = rounded(bounded * (1 / log(2)))
    coarse = 355 / 512  # This part of ln 2 has so few bits that its product with n is exact.
    r = multiply_add(n, coarse - log(2), multiply_add(n, -coarse, bounded))
    half_power = ((to_integer(n) + 126) << 23).view(F32)
    return where(x < -86, 0, _polynomial(r, [2 / factorial(k) for k in range(8)]) * half_power)


def exp2(x: Value, degree: int = 5) -> Value:
    """2^x for an x of at most 0, in fewer steps than `exp`. It is exactly 1 at 0, and 0 below -126.5."""
    bounded = maximum(x, -127)
    biased = bounded + (_ROUNDER + 127)
    return _polynomial(bounded - (biased - (_ROUNDER + 127)), _EXP2[degree]) * (biased.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return reciprocal(exp(-x) + 1)


def tanh(x: Value) -> Value:
    """Near zero the quotient would cancel, so a series takes over."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    return where(absolute(x) < 0.35, series, multiply_add(sigmoid(x * -2), -2, 1))


def reciprocal(x: Value) -> Value:
    return constant(1, F32) / x


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for each in reversed(coefficients[:-2]):
        result = multiply_add(result, x, each)
    return result
