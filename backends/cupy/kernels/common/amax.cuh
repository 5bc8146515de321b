// Absolute maxima (amax) are computed on the bits of float32 magnitudes. As integers these keep their order and put NaN
// on top, so a NaN in the input reaches the scale, as it must.
#pragma once
#include "common/types.cuh"

using AbsBits = u32;

constexpr AbsBits INFINITY_BITS = 0x7f800000, NAN_BITS = 0x7fffffff;

__device__ inline AbsBits abs_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }
