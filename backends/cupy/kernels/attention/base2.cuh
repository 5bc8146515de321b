// Softmax arithmetic in base 2, which is the base of the hardware's exponential.
#pragma once

constexpr float LOG2_E = 1.44269504089f, LN_2 = 0.69314718056f;

// This is the maximum of no logits. It is finite, so that subtracting it from itself makes no NaN.
constexpr float LOWEST = -3e38f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
