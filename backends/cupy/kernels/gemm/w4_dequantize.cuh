// Fast dequantization of 4-bit codes to mma operands. It works in registers by lop3 and magic numbers, with no
// conversion instruction.
#pragma once
#include "common/warp.cuh"
#include "ptx/convert.cuh"

// Puts the codes at bits 0 and 16 into the low mantissa bits of two 16-bit `magic` numbers. Each code adds that many
// units in the last place (ulps) to its number.
__device__ inline u32 embed_codes(u32 codes, u32 magic) {
  u32 bits;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(bits) : "r"(codes), "r"(magic));  // (a & b) | c
  return bits;
}

__device__ inline Pack<Half> subtract_zero_at(u32 magic, u32 codes, u32 zero) {
  u32 bits = embed_codes(codes, magic);
  asm("sub.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(zero * 0x10001 + magic));
  return {bits};
}

// Returns code - zero exactly. An ulp is 1 at 1024 in fp16, and at 128 in bf16. For int8, each byte holds a code.
template <class T> __device__ Pack<T> subtract_zero(u32 codes, u32 zero);

template <> __device__ inline Pack<Half> subtract_zero(u32 codes, u32 zero) {
  return subtract_zero_at(0x64006400, codes, zero);
}
template <> __device__ inline Pack<BFloat> subtract_zero(u32 codes, u32 zero) {
  u32 bits = embed_codes(codes, 0x43004300);
  // This computes x * 1 + -(128 + zero), as sm_80 has no bf16 subtraction.
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(bits) : "r"(0x3f803f80), "r"(zero * 0x10001 + 0xc300c300));
  return {bits};
}
template <> __device__ inline Pack<float> subtract_zero(u32 codes, u32 zero) {
  u32 bits = subtract_zero<BFloat>(codes, zero).bits;
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000)};
}
template <> __device__ inline Pack<Int8> subtract_zero(u32 codes, u32 zero) {
  return {((codes & 0x0f0f0f0f) + (0x80808080 - zero * 0x01010101)) ^ 0x80808080};  // With 128 added, no byte borrows.
}

// Returns (code - zero) * scale, rounded to T.
template <class T> __device__ Pack<T> dequantize(u32 codes, u32 zero, float scale);

template <> __device__ inline Pack<BFloat> dequantize(u32 codes, u32 zero, float scale) {
  u32 bits = subtract_zero<BFloat>(codes, zero).bits;
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(bits) : "r"(pack<BFloat>(scale, scale).bits));
  return {bits};
}
// A small scale is multiplied by 16, and its codes are embedded at 64, where an ulp is 1/16. That keeps the scale from
// losing digits as an fp16 subnormal before its weights would.
template <> __device__ inline Pack<Half> dequantize(u32 codes, u32 zero, float scale) {
  const bool small = fabsf(scale) < 1;
  const float factor = small ? 16 * scale : scale;
  u32 bits = subtract_zero_at(small ? 0x54005400 : 0x64006400, codes, zero).bits;
  asm("mul.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(pack<Half>(factor, factor).bits));
  return {bits};
}

// These are a lane's codes for 64 columns, in four steps of 16, as `subtract_zero` takes them. In each step, entry i
// belongs to row `quad_id + 8 (i % 2)`. A 16-bit mma (mma.cuh) uses four entries, and an int8 one uses two.
struct Codes {
  u32 at[4][4];
};

// Unpacks 64 columns of a tile in fragment_layout.py's order, where `words_of(lane)` loads a lane's 16 bytes. For int8
// a lane needs four adjacent columns, and finds them in the words of two lanes.
template <class T, class Load> __device__ Codes fragment_codes(Load words_of) {
  const u32 first = sizeof(T) > 1 ? lane_id() : 4 * quad_id() + lane_in_quad() % 2 * 2;
  const uint4 a = words_of(first), b = sizeof(T) > 1 ? a : words_of(first + 1);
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

// These are the scales and zero points of a lane's two rows, in one quantization group.
struct GroupScales {
  float scale[2];
  u32 zero[2];
};

// This many aligned columns, up to 128, are sure to lie in one group.
constexpr int K_PER_SCALE = minimum(GROUP_WIDTH & -GROUP_WIDTH, 128);

// A stage has COLUMNS columns, and starts at a multiple of START. COUNT is the most groups that it can touch, and
// `index` says which of those holds a column.
template <int COLUMNS, int START = COLUMNS> struct StageGroups {
  static constexpr bool NESTED = START % GROUP_WIDTH == 0 || (START == COLUMNS && GROUP_WIDTH % COLUMNS == 0);
  static constexpr int COUNT = NESTED ? ceil_div(COLUMNS, GROUP_WIDTH) : COLUMNS / GROUP_WIDTH + 2;

  __device__ static u32 index(u32 stage_start, int offset) {
    return ((NESTED ? 0 : stage_start % GROUP_WIDTH) + offset) / GROUP_WIDTH;
  }
};
