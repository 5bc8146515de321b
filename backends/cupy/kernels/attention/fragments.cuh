// The mma fragments of queries, keys and values.
//
// The operands are swapped: keys and values are the 16-row operand and queries the 8-row one, so that a few heads waste
// little. An 8-bit cache is converted to fp16, which is exact, and nothing is narrowed to 8 bits. That conversion
// permutes the columns, so the queries and the result are permuted to match.
#pragma once
#include "attention/kv_loader.cuh"

constexpr bool CACHE_8BIT = sizeof(Cached) == 1;
constexpr int STEPS = PADDED_DIM / 16;

struct FragmentPair {
  Fragment<Operand> at[2];
};

// Loads the A operands of K * Q^T for 16 keys. The two together reduce over 32 columns.
template <class T> __device__ FragmentPair key_fragments(const KvRows<T>& rows, int key, int d) {
  if constexpr (sizeof(T) == 1) {
    const auto codes = rows.a_fragment(key, d);
    FragmentPair pair;
#pragma unroll
    for (int i = 0; i < 8; ++i) pair.at[i / 4].at[i % 4] = to_half2(codes.at[i / 4 * 2 + i % 2], i / 2 % 2);
    return pair;
  } else {
    return {rows.a_fragment(key, d), rows.a_fragment(key, d + 16)};
  }
}

// Loads the A operands of V^T * P^T. Each reduces over the same 16 values, for 16 columns of the result.
template <class T> __device__ FragmentPair value_fragments(const KvRows<T>& rows, int key, int d) {
  FragmentPair pair;
  if constexpr (sizeof(T) == 1) {
    // ldmatrix transposes pairs of bytes, so a Pack holds two columns of one value and then of the next.
    auto codes = rows.transposed_b_fragments(key, PADDED_DIM + d);
#pragma unroll
    for (auto& each : codes.at) each.bits = __byte_perm(each.bits, 0, 0x3120);
#pragma unroll
    for (int i = 0; i < 8; ++i) pair.at[i / 4].at[i % 4] = to_half2(codes.at[i / 2], i % 2);
  } else {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const auto b = rows.transposed_b_fragments(key, PADDED_DIM + d + 16 * step);
      pair.at[step] = {{b.at[0], b.at[2], b.at[1], b.at[3]}};
    }
  }
  return pair;
}

// Returns which of a step's 16 columns is in the upper or the lower half of this lane's accumulators.
__device__ inline int value_column(int half) { return CACHE_8BIT ? 2 * quad_id() + half : quad_id() + 8 * half; }

// These are eight query rows, as the B operands of every step of 16 columns.
struct QueryFragments {
  Pack<Operand> at[STEPS][2];
  float prescale = 1;  // Row `quad_id` has been multiplied by this.

  __device__ void load(const Arguments& args, const TileCoord& coord, u32 sequence, int first_row) {
    const int row = first_row + quad_id();
    const bool valid = row < coord.rows;
    const Query* from = &args.query.at(sequence, coord.token(row), coord.head(row), 0);
    // With nothing to convert, nothing waits for the loads. An 8-bit cache always needs the prescale.
    if constexpr (QUERY_ALIGNED && !CACHE_8BIT && IS_SAME<Query, Operand>) {
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        const int d = 8 * i + 2 * lane_in_quad();
        at[i / 2][i % 2] = valid && d < HEAD_DIM ? *reinterpret_cast<const Pack<Operand>*>(from + d) : Pack<Operand>{};
      }
      return;
    }
    constexpr int VEC_SIZE = !QUERY_ALIGNED ? 1 : CACHE_8BIT ? 4 : 2;
    using Columns = Vector<Query, VEC_SIZE>;
    float x[STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += VEC_SIZE) {
      const int d = i / 4 * 16 + (CACHE_8BIT ? 4 * lane_in_quad() + i % 4 : 2 * lane_in_quad() + i % 2 + i % 4 / 2 * 8);
      const auto vector = valid && d < HEAD_DIM ? Columns::load(from, args.query.stride[3], d) : Columns{};
#pragma unroll
      for (int j = 0; j < VEC_SIZE; ++j) x[i / 4][i % 4 + j] = to_float(vector.at[j]);
    }
    if (CACHE_8BIT) prescale = prescale_for_fp16(x);
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i)
      at[i / 2][i % 2] = pack<Operand>(x[i / 2][i % 2 * 2] * prescale, x[i / 2][i % 2 * 2 + 1] * prescale);
  }

 private:
  // A bf16 or float32 row may lie outside fp16's range. This returns the power of two that takes its amax to 2^14.
  __device__ static float prescale_for_fp16(const float (&x)[STEPS][4]) {
    float amax = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) amax = fmaxf(amax, fabsf(x[i / 4][i % 4]));
    amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 1));
    amax = fmaxf(amax, __shfl_xor_sync(FULL_MASK, amax, 2));
    return __uint_as_float((u32(2 * 127 + 14) << 23) - (__float_as_uint(amax) & 0x7f800000));
  }
};
