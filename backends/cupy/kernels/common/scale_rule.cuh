// The scale of a dynamic quantization, and the division by it.
#pragma once
#include "common/amax.cuh"

// Computes the scale that divides a range, which extends `above` and `below` zero, into `steps` quantization steps.
struct ScaleRule {
  double steps, min_scale;

  __device__ float operator()(AbsBits above, AbsBits below = 0) const {
    const float scale = __uint_as_float(above) / float(steps) + (below ? __uint_as_float(below) / float(steps) : 0);
    return scale < float(min_scale) ? float(min_scale) : scale;
  }
};

// Computes x / scale by a reciprocal and one Newton step, which rounds as a division does but has no branches.
struct FastDivider {
  float scale, reciprocal = 1 / scale;

  // The result is NaN wherever an infinity is involved.
  __device__ float divide_finite(float x) const {
    const float estimate = x * reciprocal;
    return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
  }

  __device__ float divide(float x) const {
    return divide_finite(x) == divide_finite(x) ? divide_finite(x) : x * reciprocal;
  }
};
