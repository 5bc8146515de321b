// cvt: conversions between the number formats. Narrowing rounds half to even, and to 8 bits it also saturates.
#pragma once
#include "common/types.cuh"

__device__ inline float to_float(float x) { return x; }
__device__ inline float to_float(BFloat x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ inline float to_float(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

template <class T> __device__ Pack<T> pack(float x, float y);
template <> __device__ inline Pack<float> pack(float x, float y) { return {x, y}; }
template <> __device__ inline Pack<Half> pack(float x, float y) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
  return {bits};
}
template <> __device__ inline Pack<BFloat> pack(float x, float y) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
  return {bits};
}

template <class T> __device__ T from_float(float x) { return {u16(pack<T>(x, 0.f).bits)}; }
template <> __device__ inline float from_float(float x) { return x; }
template <> __device__ inline Int8 from_float(float x) {
  int code;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(x));
  return code;
}
template <> __device__ inline Fp8 from_float(float x) {
  u16 codes;
  if constexpr (HAS_FP8) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(codes) : "f"(x));
  } else {
    const float magnitude = fminf(fabsf(x), 448);
    const u32 bits = __float_as_uint(magnitude);
    // A normal number drops 20 bits, rounding half to even, and changes its exponent's bias. A subnormal one is rounded
    // by adding 2^14, whose unit in the last place is 2^-9.
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    const u32 subnormal = __float_as_uint(magnitude + 16384) & 15;
    codes = (x != x ? 0x7f : magnitude < 0x1p-6f ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
  }
  return {u8(codes)};
}

// Converting four numbers at a time takes fewer of the slow conversion instructions.
template <class T> __device__ u32 pack_four(const float* x);
template <> __device__ inline u32 pack_four<Int8>(const float* x) {
  u32 bits = 0;
#pragma unroll
  for (int i = 2; i >= 0; i -= 2)
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(bits) : "r"(__float2int_rn(x[i + 1])), "r"(__float2int_rn(x[i])));
  return bits;
}
template <> __device__ inline u32 pack_four<Fp8>(const float* x) {
  u16 pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if constexpr (HAS_FP8)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pairs[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
    else
      pairs[i] = from_float<Fp8>(x[2 * i]).bits | from_float<Fp8>(x[2 * i + 1]).bits << 8;
  return pairs[0] | u32(pairs[1]) << 16;
}

// Returns number `index` of the one or two that a word holds.
template <class T> __device__ float unpack(u32 word, int index) { return to_float(T{u16(word >> 16 * index)}); }
template <> __device__ inline float unpack<BFloat>(u32 word, int index) {
  return __uint_as_float(index ? word & 0xffff0000 : word << 16);
}
template <> __device__ inline float unpack<float>(u32 word, int) { return __uint_as_float(word); }

// Updates a running minimum and maximum with `word`, element by element. A NaN propagates to both.
template <class T> __device__ void update_min_max(u32& low, u32& high, u32 word);
#define UPDATE_MIN_MAX(T, TYPE)                                                                                \
  template <> __device__ inline void update_min_max<T>(u32& low, u32& high, u32 word) {                        \
    asm("min.NaN." TYPE " %0, %0, %2; max.NaN." TYPE " %1, %1, %2;" : "+r"(low), "+r"(high) : "r"(word));      \
  }
UPDATE_MIN_MAX(Half, "f16x2")
UPDATE_MIN_MAX(BFloat, "bf16x2")
UPDATE_MIN_MAX(float, "f32")

// Converts the first or the last two of a Pack's four fp8 numbers to fp16, which is exact.
__device__ inline Pack<Half> to_half2(Pack<Fp8> codes, int half) {
  u16 pairs[2];
  u32 bits;
  if constexpr (HAS_FP8) {
    asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(codes.bits));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pairs[half]));
  } else {
    // Moved into fp16's fields, a number is 256 times too small. Only NaN, all ones, carries out when 1 is added.
    const u32 high = __byte_perm(codes.bits, 0, half ? 0x3424 : 0x1404), magnitude = high >> 1 & 0x3f803f80;
    bits = (high & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(0x5c005c00));
  }
  return {bits};
}

// int8 converts by a magic number: with its sign flipped and fp16's exponent of 1024 above it, a byte reads as 1152
// more than it is.
__device__ inline Pack<Half> to_half2(Pack<Int8> codes, int half) {
  u32 bits = __byte_perm(codes.bits ^ 0x80808080, 0x64, half ? 0x4342 : 0x4140);
  asm("sub.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(0x64806480));
  return {bits};
}

__device__ inline float to_float(Fp8 x) { return unpack<Half>(to_half2(Pack<Fp8>{x.bits}, 0).bits, 0); }

__device__ inline u32 to_tf32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}
