// The format of `w4a16` and `w4a8`: (code - zero) * scale, with 4-bit codes. They are dequantized by lop3 and magic
// numbers, with no conversion instruction.
#pragma once
#include "gemm/formats/format.cuh"
#include "gemm/formats/packed_math.cuh"

// In the following, a word has two codes of the upper row at bits 0 and 16, or two of the `lower` row at bits 4 and 20.
// Both rows are decoded where they are, which saves the lower one a shift.

// Puts the codes into the mantissas of two 16-bit `magic` numbers.
__device__ inline u32 embed_codes(u32 codes, int lower, u32 magic) {
  u32 bits;  // This computes (a & b) | c.
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(codes), "r"(0x000f000f << 4 * lower), "r"(magic));
  return bits;
}

// Returns (code - zero) * 2^exponent exactly. The magic number is the one at which a code's lowest bit has that value.
__device__ inline Pack<Half> fp16_difference(u32 codes, int lower, u32 zero, int exponent) {
  const u32 magic = power_of_two<Half>(10 - 4 * lower + exponent).bits;
  return Pack<Half>{embed_codes(codes, lower, magic)} - Pack<Half>{both_halves(zero << 4 * lower) + magic};
}

// Returns code - zero exactly, over 4 for the lower row. Its code does not fit bf16's mantissa, but the bits of any
// integer below 256 read as 2^-133 times that integer. Both rows use a multiply-add, as sm_80 cannot subtract in bf16.
__device__ inline Pack<BFloat> bf16_difference(u32 codes, int lower, u32 zero) {
  constexpr Pack<BFloat> MAGIC = power_of_two<BFloat>(7), FACTOR = power_of_two<BFloat>(127);
  if (lower) return multiply_add({codes & 0x00f000f0}, FACTOR, Pack<BFloat>{both_halves(zero << 4)} * -FACTOR);
  const Pack<BFloat> offset = {both_halves(zero) + (-MAGIC).bits};
  return multiply_add({embed_codes(codes, 0, MAGIC.bits)}, power_of_two<BFloat>(0), offset);
}

// Returns code - zero for the low nibble of each byte. With 128 added, no byte borrows.
__device__ inline Pack<Int8> int8_difference(u32 codes, u32 zero) {
  return {((codes & 0x0f0f0f0f) + (0x80808080 - zero * 0x01010101)) ^ 0x80808080};
}

struct Int4Format : FormatDefaults {
  using Word = u32;
  using Scale = IntegerScale;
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
      for (int i = 0; i < 4; ++i) codes.at[step][i] = word >> (sizeof(T) > 1 ? i / 2 * 8 : 4 * i);
    }
    return codes;
  }

  __device__ static u32 plain_codes(u32 two, int lower) { return two * (0x1001u << 4 * lower); }

  template <class T> __device__ static Fragment<T> decode(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      if constexpr (sizeof(T) == 1)
        return int8_difference(codes.at[step][i], group.zero[i % 2]);
      else if constexpr (IS_FP16<T>)
        return fp16_difference(codes.at[step][i], i % 2, group.zero[i % 2], 0);
      else
        return from_bfloat2<T>(bf16_difference(codes.at[step][i], i % 2, group.zero[i % 2]));
    });
  }

  template <class T> __device__ static float promotion_scale(const Group& group, int, int lower) {
    const float scale = to_float(group.scale[lower]);
    return lower && sizeof(T) > 1 && !IS_FP16<T> ? 4 * scale : scale;
  }

  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      const u32 pair = codes.at[step][i], zero = group.zero[i % 2];
      const float scale = promotion_scale<T>(group, step, i % 2);
      if constexpr (IS_FP16<T>) {
        // A small scale is multiplied by 16, and its codes are divided by 16. That keeps the scale from losing digits
        // as an fp16 subnormal before its weights would.
        const bool small = fabsf(scale) < 1;
        const float factor = small ? 16 * scale : scale;
        return fp16_difference(pair, i % 2, zero, small ? -4 : 0) * pack<T>(factor, factor);
      } else {
        return bf16_difference(pair, i % 2, zero) * pack<T>(scale, scale);
      }
    });
  }
};
