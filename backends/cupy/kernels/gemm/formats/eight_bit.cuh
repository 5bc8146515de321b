// The formats whose codes are bytes: `w8a16` and `fp8a16`.
#pragma once
#include "gemm/formats/format.cuh"
#include "gemm/formats/packed_math.cuh"

// Entry i of the `Codes` has its two bytes in half i % 2 of the word, from where one prmt takes them.
struct ByteFormat : FormatDefaults {
  static constexpr int BITS = 8;

  template <class T, class Load> __device__ static Codes fragment_codes(Load words_of) {
    const uint4 a = words_of(lane_id(), 0), b = words_of(lane_id(), 1);
    return {{{a.x, a.x, a.y, a.y}, {a.z, a.z, a.w, a.w}, {b.x, b.x, b.y, b.y}, {b.z, b.z, b.w, b.w}}};
  }

  __device__ static u32 plain_codes(u32 two, int) { return both_halves(two); }
};

// A weight is (code - zero) * scale. Both 16-bit types hold code - zero exactly, and `decode` returns it over 64.
struct Int8Format : ByteFormat {
  using Scale = IntegerScale;
  using Group = GroupScales<Int8Format>;
  static constexpr bool HAS_ZEROS = true;
  template <class T> static constexpr int PROMOTION_K = K_PER_SCALE;

  template <class T> __device__ static Fragment<T> decode(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      if constexpr (IS_FP16<T>)
        return fp16_difference(0x4c, codes.at[step][i], i % 2, group.zero[i % 2]);  // An ulp is 1/64 at 16.
      else
        return from_bfloat2<T>(bf16_difference(codes.at[step][i], i % 2, group.zero[i % 2]));
    });
  }

  template <class T> __device__ static float promotion_scale(const Group& group, int, int lower) {
    return 64 * to_float(group.scale[lower]);
  }

  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      const u32 word = codes.at[step][i], zero = group.zero[i % 2];
      const float scale = to_float(group.scale[i % 2]);
      if constexpr (IS_FP16<T>) {
        // A small scale is multiplied by 256, and its codes are embedded at 4, where an ulp is 1/256. That keeps the
        // scale from losing digits as an fp16 subnormal before its weights would.
        const bool small = fabsf(scale) < 1;
        const float factor = small ? 256 * scale : scale;
        return fp16_difference(small ? 0x44 : 0x64, word, i % 2, zero) * pack<T>(factor, factor);
      } else {
        return bf16_difference(word, i % 2, zero) * pack<T>(64 * scale, 64 * scale);
      }
    });
  }

 private:
  // Returns the two bytes in one half of `word`, each with the byte `high` above it.
  __device__ static u32 widen(u32 word, int half, u32 high) { return __byte_perm(word, high, half ? 0x4342 : 0x4140); }

  // Returns code - zero, in units of the last place of the fp16 magic number whose high byte is `magic`.
  __device__ static Pack<Half> fp16_difference(u32 magic, u32 word, int half, u32 zero) {
    return Pack<Half>{widen(word, half, magic)} - Pack<Half>{both_halves(magic << 8 | zero)};
  }

  // Returns (code - zero) / 64. A bf16 magic number has no room for a byte, but the subnormal numbers and the first
  // binade together do: the bits of any integer below 256 read as 2^-133 times that integer.
  __device__ static Pack<BFloat> bf16_difference(u32 word, int half, u32 zero) {
    constexpr Pack<BFloat> FACTOR = power_of_two<BFloat>(127);
    return multiply_add({widen(word, half, 0)}, FACTOR, Pack<BFloat>{both_halves(zero)} * -FACTOR);
  }
};

// Converts the first or the last two of a Pack's four fp8 numbers to bf16, which is exact.
__device__ inline Pack<BFloat> to_bfloat2(Pack<Fp8> codes, int half) {
#if __CUDA_ARCH__ >= 900
  // Through fp16 and float32, whose high halves are the results. Earlier GPUs convert too slowly for this, or cannot.
  const u32 halves = to_half2(codes, half).bits;
  return {__byte_perm(__float_as_uint(unpack<Half>(halves, 0)), __float_as_uint(unpack<Half>(halves, 1)), 0x7632)};
#else
  // Each byte is sign-extended, and then moved into bf16's fields. There it is 2^120 times too small.
  u32 extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes.bits), "r"(half ? 0xb3a2 : 0x9180));
  const Pack<BFloat> value = Pack<BFloat>{extended << 4 & 0x87f087f0} * power_of_two<BFloat>(120);
  // NaN now reads as 480. Times 1.125 * 2^119 that overflows, and the largest number, 448, does not.
  return nan_where_infinite(value * Pack<BFloat>{0x7b107b10}, value);
#endif
}

// A weight is an E4M3 number times its output's scale.
struct Fp8Format : ByteFormat {
  using Group = GroupScales<Fp8Format>;
  static constexpr bool HAS_SCALES = false, HAS_OUTPUT_SCALES = true;

  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group&) {
    return make_fragment<T>([&](int i) {
      if constexpr (IS_FP16<T>)
        return to_half2(Pack<Fp8>{codes.at[step][i]}, i % 2);
      else
        return from_bfloat2<T>(to_bfloat2({codes.at[step][i]}, i % 2));
    });
  }
};
