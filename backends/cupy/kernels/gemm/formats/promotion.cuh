// Promotion: scales a group's partial sums, adds them to the float32 accumulators, and clears them.
#pragma once
#include "gemm/formats/format.cuh"

template <class T, class Format, class Sum>
__device__ void promote(float (&acc)[4], Sum (&partial)[4], const GroupScales<Format>& group, int step) {
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    acc[e] += partial[e] * Format::template promotion_scale<T>(group, step, e / 2);
    partial[e] = 0;
  }
}
