// From 4-bit codes to tensor-core operands, in registers and with no conversion instruction.
#pragma once
#include "ptx/convert.cuh"

// The codes at bits 0 and 16, put in the lowest bits of two `base`s. Each adds itself to the number, in last places.
__device__ inline u32 embed_codes(u32 codes, u32 base) {
  u32 bits;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(bits) : "r"(codes), "r"(base));  // (a & b) | c
  return bits;
}

__device__ inline Pack<Half> subtract_zero_above(u32 base, u32 codes, u32 zero) {
  u32 bits = embed_codes(codes, base);
  asm("sub.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(zero * 0x10001 + base));
  return {bits};
}

// code - zero, exactly. The last place is worth 1 at 1024 in fp16, and at 128 in bf16. For int8, a byte holds a code.
template <class T> __device__ Pack<T> subtract_zero(u32 codes, u32 zero);

template <> __device__ inline Pack<Half> subtract_zero(u32 codes, u32 zero) {
  return subtract_zero_above(0x64006400, codes, zero);
}
template <> __device__ inline Pack<BFloat> subtract_zero(u32 codes, u32 zero) {
  u32 bits = embed_codes(codes, 0x43004300);
  // x * 1 + -(128 + zero): sm_80 has no bf16 subtraction.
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

// (code - zero) * scale, rounded to T.
template <class T> __device__ Pack<T> dequantize(u32 codes, u32 zero, float scale);

template <> __device__ inline Pack<BFloat> dequantize(u32 codes, u32 zero, float scale) {
  u32 bits = subtract_zero<BFloat>(codes, zero).bits;
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(bits) : "r"(pack<BFloat>(scale, scale).bits));
  return {bits};
}
// At 64 the last place is worth 1/16. That keeps a small scale from losing digits before its weights would.
template <> __device__ inline Pack<Half> dequantize(u32 codes, u32 zero, float scale) {
  const bool small = fabsf(scale) < 1;
  const float factor = small ? 16 * scale : scale;
  u32 bits = subtract_zero_above(small ? 0x54005400 : 0x64006400, codes, zero).bits;
  asm("mul.f16x2 %0, %0, %1;" : "+r"(bits) : "r"(pack<Half>(factor, factor).bits));
  return {bits};
}

// A lane's codes for 64 columns, in four steps of 16, as `subtract_zero` takes them. In each step, entry i belongs to
// row `quad + 8 (i % 2)`; there are four for a 16-bit mma (mma.cuh), and two for an int8 one.
struct Codes {
  u32 at[4][4];
};

// From 64 columns of a tile in fragment_layout.py's order, where `words_of(lane)` loads a lane's 16 bytes. For int8 a
// lane needs four neighbouring columns, and finds them in the words of two others.
template <class T, class Load> __device__ Codes fragment_codes(Load words_of) {
  const u32 first = sizeof(T) > 1 ? lane() : 4 * quad() + member() % 2 * 2;
  const uint4 a = words_of(first), b = sizeof(T) > 1 ? a : words_of(first + 1);
  const u32 as[] = {a.x, a.y, a.z, a.w}, bs[] = {b.x, b.y, b.z, b.w};
  Codes codes;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const u32 word = sizeof(T) > 1 ? as[step] : __byte_perm(as[step], bs[step], 0x6420 + member() / 2 * 0x1111);
#pragma unroll
    for (int i = 0; i < 4; ++i) codes.at[step][i] = word >> 4 * i;
  }
  return codes;
}

// The scales and zeros of a lane's two rows.
struct Group {
  float scale[2];
  u32 zero[2];
};

// The columns that are sure to share a group, up to 128.
constexpr int SPAN = smaller(GROUP_WIDTH & -GROUP_WIDTH, 128);

// The most groups that a stage of COLUMNS columns from a multiple of START touches, and which holds a column of it.
template <int COLUMNS, int START = COLUMNS> struct StageGroups {
  static constexpr bool NESTED = START % GROUP_WIDTH == 0 || (START == COLUMNS && GROUP_WIDTH % COLUMNS == 0);
  static constexpr int COUNT = NESTED ? ceil_div(COLUMNS, GROUP_WIDTH) : COLUMNS / GROUP_WIDTH + 2;

  __device__ static u32 index(u32 stage_start, int offset) {
    return ((NESTED ? 0 : stage_start % GROUP_WIDTH) + offset) / GROUP_WIDTH;
  }
};
