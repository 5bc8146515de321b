// The formats whose codes are E2M1 numbers: `mxfp4` and `nvfp4`.
//
// With its sign at bit 15 and its other bits at 8 to 6, a code reads as a bf16 number 2^126 times too small, subnormal
// 0.5 included. Code times scale is exact in bf16, so the tensor cores can accumulate over all of K.
//
// To a kernel, a group is 64 columns, and its Scale holds the bytes of the two or four scales that those have.
#pragma once
#include "gemm/formats/eight_bit.cuh"

// Each entry of the `Codes` is a bf16 pair.
struct E2m1Format : FormatDefaults {
  static constexpr int BITS = 4;
  static constexpr bool BYTE_SCALES = true;
  static constexpr u32 BF16_FIELDS = 0x81c081c0;

  // fragment_layout.py places three pairs of a word so that a rotation and a mask yield each. The fourth has the bits
  // that are left, which one multiplication moves by three distances at once, with no carry.
  template <class T, class Load> __device__ static Codes fragment_codes(Load words_of) {
    const uint4 loaded = words_of(lane_id(), 0);
    const u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    Codes codes;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const u32 word = words[step];
#pragma unroll
      for (int i = 0; i < 3; ++i) codes.at[step][i] = __funnelshift_r(word, word, 3 * i) & BF16_FIELDS;
      codes.at[step][3] = (word & 0x001b001b) * 0x4108 & BF16_FIELDS;
    }
    return codes;
  }

  __device__ static u32 plain_codes(u32 two, int) { return (two * 0x1001 & 0x000f000f) * 0x1040 & BF16_FIELDS; }

  // Moves a pair to fp16's fields, where it is 2^14 times too small. The product keeps the sign and shifts the rest.
  __device__ static Pack<Half> in_fp16_fields(u32 pair) { return {pair * 9 & 0x8e008e00}; }
};

// A weight is its code times a power of two (E8M0) for each 32 columns. Those span bf16's range, but not fp16's.
struct Mxfp4Format : E2m1Format {
  using Scale = u16;
  using Group = GroupScales<Mxfp4Format>;
  template <class T> static constexpr int PROMOTION_K = IS_FP16<T> ? 32 : 0;

  // The bias takes a multiplication of its own, as 2^126 times a scale above 2 would overflow.
  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group& group) {
    return make_fragment<T>([&](int i) {
      const Pack<BFloat> values = Pack<BFloat>{codes.at[step][i]} * power_of_two<BFloat>(126);
      return from_bfloat2<T>(values * broadcast(scales(group, step), i % 2));
    });
  }

  template <class T> __device__ static Fragment<Half> decode(const Codes& codes, int step, const Group&) {
    return make_fragment<Half>([&](int i) { return in_fp16_fields(codes.at[step][i]) * power_of_two<Half>(14); });
  }

  template <class T> __device__ static float promotion_scale(const Group& group, int step, int lower) {
    return unpack<BFloat>(scales(group, step).bits, lower);
  }

  // Returns both rows' scales at a step. A byte is bf16's exponent, except that 0 is 2^-127 and 255 is NaN.
  __device__ static Pack<BFloat> scales(const Group& group, int step) {
    Pack<BFloat> pair = {(step < 2 ? bytes_of(group) << 7 : bytes_of(group) >> 1) & 0x7f807f80};
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair.bits) : "r"(0x00400040));
    return nan_where_infinite(pair, pair);
  }

  // Returns a word with each scale in byte 2 lower + step / 2.
  __device__ static u32 bytes_of(const Group& group) { return group.scale[0] | u32(group.scale[1]) << 16; }
};

// This makes each row's largest scale 2^13, the most at which fp16 holds every code. Scales down to 2^-36 of the
// largest then give exact weights, however large or small the row is.
template <> struct RowNormalizer<Mxfp4Format, Half> {
  using Group = Mxfp4Format::Group;
  static constexpr int TARGET = 13;
  static constexpr u32 TARGET_BYTES = 0x01010101u * (127 + TARGET);

  __device__ RowNormalizer(const WeightViews<Mxfp4Format>& weights, i64 tile) {
    const u32* scales = reinterpret_cast<const u32*>(&weights.scales.at(tile, 0)) + quad_id();
    auto scan = [&](auto filter) {
      u32 bytes = 0;
#pragma unroll 4
      for (int i = lane_in_quad(); i < int(weights.groups); i += 4) bytes = __vmaxu4(bytes, filter(scales[8 * i], i));
      bytes = __vmaxu4(bytes, __shfl_xor_sync(FULL_MASK, bytes, 1));
      bytes = __vmaxu4(bytes, __shfl_xor_sync(FULL_MASK, bytes, 2));
      return __vmaxu4(bytes, __byte_perm(bytes, 0, 0x2301));
    };
    largest = scan([](u32 bytes, int) { return bytes; });
    // A block of zeros may have any scale, and must not push the rest of its row out of range. So before a row is
    // scaled down, which is rare, its codes are read too.
    if (__ballot_sync(FULL_MASK, __vsubus4(largest, TARGET_BYTES)))
      largest = scan([&](u32 bytes, int i) { return without_zero_blocks(bytes, &weights.codes.at(tile, 128 * i)); });
  }

  __device__ Group normalize(Group group) const {
    return group_of(__vsubus4(TARGET_BYTES, __vsubus4(largest, Mxfp4Format::bytes_of(group))));
  }

  // A NaN scale is the largest of its row, and so reaches the result through this.
  __device__ float factor(int lower) const {
    return Mxfp4Format::promotion_scale<Half>(group_of(largest), 0, lower) / (1 << TARGET);
  }

 private:
  __device__ static Group group_of(u32 bytes) { return {{u16(bytes), u16(bytes >> 16)}}; }

  // Clears each scale, other than NaN, whose codes are all zeros. `part` holds the group's codes.
  __device__ static u32 without_zero_blocks(u32 bytes, const u32* part) {
    u32 kept = __vcmpeq4(bytes, ~0u);
#pragma unroll 1
    for (int lane = 4 * quad_id(); lane < 4 * quad_id() + 4; ++lane) {
      auto words_of = [&](u32, int) { return reinterpret_cast<const uint4*>(part)[lane]; };
      const Codes codes = Mxfp4Format::fragment_codes<Half>(words_of);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (codes.at[i / 4][i % 4] & 0x7fff7fff) kept |= 0xffu << 8 * (2 * (i % 2) + i / 8);
    }
    return bytes & kept;
  }

  u32 largest;  // Both bytes of a row are the same.
};

// A weight is its code, times an E4M3 scale for each 16 columns, times its output's scale. The codes' bias is folded
// into the E4M3 scales as far as their range allows, which in both 16-bit types leaves a factor of 2^7.
struct Nvfp4Format : E2m1Format {
  using Scale = u32;
  using Group = GroupScales<Nvfp4Format>;
  static constexpr bool HAS_OUTPUT_SCALES = true;
  static constexpr float OUTPUT_FACTOR = 128;

  // Returns both rows' scales at step `lane_in_quad`.
  __device__ static Pack<Fp8> own_scales(const Group& group) {
    return {__byte_perm(group.scale[0], group.scale[1], 0x40 + 0x11 * lane_in_quad())};
  }

  template <class T> __device__ static Fragment<T> dequantize(const Codes& codes, int step, const Group& group) {
    // The lanes of a quad have the same rows. So each converts the scales of one step, and shares them by a shuffle.
    const Pack<Fp8> own = own_scales(group);
    if constexpr (IS_FP16<T>) {
      const Pack<Half> scales = of_step(to_half2(own, 0) * power_of_two<Half>(7), step);
      return make_fragment<T>([&](int i) { return in_fp16_fields(codes.at[step][i]) * broadcast(scales, i % 2); });
    } else {
      const Pack<BFloat> scales = of_step(to_bfloat2(own, 0) * power_of_two<BFloat>(119), step);
      return make_fragment<T>(
          [&](int i) { return from_bfloat2<T>(Pack<BFloat>{codes.at[step][i]} * broadcast(scales, i % 2)); });
    }
  }

 private:
  template <class T> __device__ static Pack<T> of_step(Pack<T> own, int step) {
    return {__shfl_sync(FULL_MASK, own.bits, step, 4)};
  }
};
