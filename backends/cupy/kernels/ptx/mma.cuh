// mma.sync: a warp computes acc[16 x 8] += a[16 x k] * b[8 x k]^T on the tensor cores. k is two Packs for each lane.
//
//   a: | 0  2 |    b: | b0  b1 |    acc: | 0 1 |  row quad_id, columns 2 lane_in_quad and 2 lane_in_quad + 1
//      | 1  3 |                          | 2 3 |  row quad_id + 8
#pragma once
#include "ptx/convert.cuh"

// A Fragment is a lane's part of four 8-row matrices.
template <class T> struct Fragment {
  Pack<T> at[4];
};

// Transposes an 8 x 8 matrix across the warp.
template <class T> __device__ Pack<T> transpose(Pack<T> x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x.bits));
  return x;
}

// movmatrix moves 16-bit elements, so the low and high halves of float32 numbers are transposed separately.
__device__ inline Pack<float> transpose(Pack<float> p) {
  const u32 x = __float_as_uint(p.x), y = __float_as_uint(p.y);
  const u32 low = transpose(Pack<Half>{__byte_perm(x, y, 0x5410)}).bits;
  const u32 high = transpose(Pack<Half>{__byte_perm(x, y, 0x7632)}).bits;
  return {__uint_as_float(__byte_perm(low, high, 0x5410)), __uint_as_float(__byte_perm(low, high, 0x7632))};
}

#define MMA(TYPES, REG, a0, a1, a2, a3, b0, b1)                                                    \
  asm("mma.sync.aligned." TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : REG(acc[0]), REG(acc[1]), REG(acc[2]), REG(acc[3])                                         \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#define MMA_PACKS(TYPES, REG) MMA(TYPES, REG, a.at[0].bits, a.at[1].bits, a.at[2].bits, a.at[3].bits, b0.bits, b1.bits)

__device__ inline void mma(float (&acc)[4], Fragment<Half> a, Pack<Half> b0, Pack<Half> b1) {
  MMA_PACKS("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

__device__ inline void mma(float (&acc)[4], Fragment<BFloat> a, Pack<BFloat> b0, Pack<BFloat> b1) {
  MMA_PACKS("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

__device__ inline void mma(int (&acc)[4], Fragment<Int8> a, Pack<Int8> b0, Pack<Int8> b1) {
  MMA_PACKS("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// This int8 form has k = 16, so a is matrices 0 and 1 alone.
__device__ inline void mma(int (&acc)[4], Pack<Int8> a0, Pack<Int8> a1, Pack<Int8> b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3]) : "r"(a0.bits), "r"(a1.bits), "r"(b.bits));
}

// The remaining forms take two instructions. Each sees half of the columns, permuted in the same way in a and b.

__device__ inline void mma(float (&acc)[4], Fragment<float> a, Pack<float> b0, Pack<float> b1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Pack<float> top = a.at[2 * half], bottom = a.at[2 * half + 1], b = half ? b1 : b0;
    MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", to_tf32(top.x), to_tf32(bottom.x), to_tf32(top.y),
        to_tf32(bottom.y), to_tf32(b.x), to_tf32(b.y));
  }
}

// fp8 goes through fp16, which holds every fp8 number exactly and accumulates in full float32.
__device__ inline void mma(float (&acc)[4], Fragment<Fp8> a, Pack<Fp8> b0, Pack<Fp8> b1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragment<Half> wide{{to_half2(a.at[0], half), to_half2(a.at[1], half),
                         to_half2(a.at[2], half), to_half2(a.at[3], half)}};
    mma(acc, wide, to_half2(b0, half), to_half2(b1, half));
  }
}
