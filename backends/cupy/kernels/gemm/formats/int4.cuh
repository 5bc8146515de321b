// The format of `w4a16` and `w4a8`: (code - zero) * scale, with 4-bit codes. They are dequantized by lop3 and magic
// numbers, with no conversion instruction.
#pragma once
#include "gemm/formats/format.cuh"
#include "gemm/formats/packed_math.cuh"

// Puts the codes at bits 0 and 16 into the low mantissa bits of two 16-bit `magic` numbers. Each code adds that many
// units in the last place (ulps) to its number.
__device__ inline u32 embed_codes(u32 codes, u32 magic) {
  u32 bits;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(bits) : "r"(codes), "r"(magic));  // (a & b) | c
  return bits;
}

__device__ inline Pack<Half> subtract_zero_at(u32 magic, u32 codes, u32 zero) {
  return Pack<Half>{embed_codes(codes, magic)} - Pack<Half>{both_halves(zero) + magic};
}

// Returns code - zero exactly. An ulp is 1 at 1024 in fp16, and at 128 in bf16. For int8, each byte holds a code.
template <class T> __device__ Pack<T> subtract_zero(u32 codes, u32 zero);

template <> __device__ inline Pack<Half> subtract_zero(u32 codes, u32 zero) {
  return subtract_zero_at(0x64006400, codes, zero);
}
// This computes x * 1 + -(128 + zero), as sm_80 has no bf16 subtraction.
template <> __device__ inline Pack<BFloat> subtract_zero(u32 codes, u32 zero) {
  return multiply_add({embed_codes(codes, 0x43004300)}, power_of_two<BFloat>(0), {both_halves(zero) + 0xc300c300});
}
template <> __device__ inline Pack<float> subtract_zero(u32 codes, u32 zero) {
  return from_bfloat2<float>(subtract_zero<BFloat>(codes, zero));
}
template <> __device__ inline Pack<Int8> subtract_zero(u32 codes, u32 zero) {
  return {((codes & 0x0f0f0f0f) + (0x80808080 - zero * 0x01010101)) ^ 0x80808080};  // With 128 added, no byte borrows.
}

struct Int4Format : FormatDefaults {
  using Word = u32;
  using Group = GroupScales<Int4Format>;
  static constexpr int BITS = 4;
  static constexpr bool HAS_ZEROS = true;
  template <class T> static constexpr int PROMOTION_K = K_PER_SCALE;

  // For int8 a lane needs four adjacent columns, and finds them in the words of two lanes.
  template <class T, class Load> __device__ static Codes fragment_codes(Load words_of) {
    const u32 first = sizeof(T) > 1 ? lane_id() : 4 * quad_id() + lane_in_quad() % 2 * 2;
    const uint4 a = words_of(first, 0), b = sizeof(T) > 1 ? a : words_of(first + 1, 0);
    const u32 as[] = {a.x, a.y, a.z, a.w}, bs[] = {b.x, b.y, b.z, b.w};
    Codes codes;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const u32 word = sizeof(T) > 1 ? as[step] : __byte_perm(as[step], bs[step], 0x6420 + lane_in_quad() / 2 * 0x1111);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes.at[step][i] = word >> 4 * i;
    }
    return codes;
  }

  __device__ static u32 plain_codes(u32 two) { return two * 0x1001u; }

  template <class T> __device__ static Fragment<T> decode(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) { return subtract_zero<T>(codes.at[step][i], group.zero[i % 2]); });
  }

  __device__ static float promotion_scale(const Group& group, int, int lower) { return group.scale[lower]; }

  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      const u32 pair = codes.at[step][i], zero = group.zero[i % 2];
      const float scale = group.scale[i % 2];
      if constexpr (IS_FP16<T>) {
        // A small scale is multiplied by 16, and its codes are embedded at 64, where an ulp is 1/16. That keeps the
        // scale from losing digits as an fp16 subnormal before its weights would.
        const bool small = fabsf(scale) < 1;
        const float factor = small ? 16 * scale : scale;
        return subtract_zero_at(small ? 0x54005400 : 0x64006400, pair, zero) * pack<T>(factor, factor);
      } else {
        return subtract_zero<T>(pair, zero) * pack<T>(scale, scale);
      }
    });
  }
};
