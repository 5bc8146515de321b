// Arithmetic on pairs of 16-bit floats. None of it flushes subnormal numbers, on which the formats' decoding relies.
//
// Each result has a register of its own ("=r"). With "+r", ptxas can leave a copy among the wgmmas that read the
// result, and then serializes them all (its message C7513).
#pragma once
#include "ptx/convert.cuh"

// Returns a word with `bits` in both halves.
__device__ constexpr u32 both_halves(u32 bits) { return bits * 0x10001; }

// Returns two copies of 2^exponent, which must be a normal number.
template <class T> __device__ constexpr Pack<T> power_of_two(int exponent) {
  return {both_halves(IS_FP16<T> ? (exponent + 15) << 10 : (exponent + 127) << 7)};
}

__device__ constexpr Pack<BFloat> operator-(Pack<BFloat> a) { return {a.bits ^ 0x80008000}; }

__device__ inline Pack<BFloat> multiply_add(Pack<BFloat> a, Pack<BFloat> b, Pack<BFloat> c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a.bits) : "r"(a.bits), "r"(b.bits), "r"(c.bits));
  return a;
}

__device__ inline Pack<BFloat> operator*(Pack<BFloat> a, Pack<BFloat> b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.bf16x2 %0, %1, %2;" : "=r"(a.bits) : "r"(a.bits), "r"(b.bits));
  return a;
#else
  return multiply_add(a, b, {0x80008000});
#endif
}

__device__ inline Pack<Half> operator*(Pack<Half> a, Pack<Half> b) {
  asm("mul.f16x2 %0, %1, %2;" : "=r"(a.bits) : "r"(a.bits), "r"(b.bits));
  return a;
}

__device__ inline Pack<Half> operator-(Pack<Half> a, Pack<Half> b) {
  asm("sub.f16x2 %0, %1, %2;" : "=r"(a.bits) : "r"(a.bits), "r"(b.bits));
  return a;
}

// Returns `x`, with NaN wherever `probe` is infinite.
__device__ inline Pack<BFloat> nan_where_infinite(Pack<BFloat> probe, Pack<BFloat> x) {
  return multiply_add(probe, {0}, x);
}

// Returns two copies of one of a pair's numbers. It is free as the operand of a multiplication.
template <class T> __device__ Pack<T> broadcast(Pack<T> pair, int index) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair.bits));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair.bits) : "h"(halves[index]));
  return pair;
}

// Converts a pair to the tokens' type. Only fp16 can round.
template <class T> __device__ Pack<T> from_bfloat2(Pack<BFloat> pair) {
  return pack<T>(unpack<BFloat>(pair.bits, 0), unpack<BFloat>(pair.bits, 1));
}
template <> __device__ inline Pack<BFloat> from_bfloat2(Pack<BFloat> pair) { return pair; }
