// Bits of a float32 magnitude. As integers they keep their order and put NaN on top: it must reach the scale.
#pragma once
#include "common/types.cuh"

using Magnitude = u32;

constexpr Magnitude INFINITE = 0x7f800000, NOT_A_NUMBER = 0x7fffffff;

__device__ inline Magnitude magnitude_of(float x) { return __float_as_uint(x) & 0x7fffffff; }

// The largest among LANES neighbouring lanes.
template <int LANES> __device__ Magnitude largest_of(Magnitude value) {
  if constexpr (LANES >= 32) value = __reduce_max_sync(WHOLE_WARP, value);
#pragma unroll
  for (int distance = 1; distance < LANES % 32; distance *= 2)
    value = larger(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  return value;
}
