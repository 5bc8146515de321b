// Queries, keys and values as the tensor cores take them.
//
// Keys and values are the 16-row operand and queries the 8-row one, so that a few heads waste little. An 8-bit cache is
// widened to fp16, which is exact; nothing is narrowed to 8 bits. Widening takes columns out of order, and the queries
// and the result follow suit.
#pragma once
#include "attention/kv_loader.cuh"

constexpr bool WIDENED = sizeof(Cached) == 1;
constexpr int STEPS = WIDTH / 16;

struct TwoSteps {
  Fragment<Operand> at[2];
};

// The `a`s that sum over 32 columns of 16 keys.
template <class T> __device__ TwoSteps key_steps(const ChunkRows<T>& rows, int key, int d) {
  if constexpr (sizeof(T) == 1) {
    const auto codes = rows.a_fragment(key, d);
    TwoSteps steps;
#pragma unroll
    for (int i = 0; i < 8; ++i) steps.at[i / 4].at[i % 4] = widen(codes.at[i / 4 * 2 + i % 2], i / 2 % 2);
    return steps;
  } else {
    return {rows.a_fragment(key, d), rows.a_fragment(key, d + 16)};
  }
}

// The `a`s that sum over 16 values, for 16 columns each.
template <class T> __device__ TwoSteps value_steps(const ChunkRows<T>& rows, int key, int d) {
  TwoSteps steps;
  if constexpr (sizeof(T) == 1) {
    // Transposed in pairs of bytes, a Pack holds two columns of one value and then of the next.
    auto codes = rows.transposed_b_fragments(key, WIDTH + d);
#pragma unroll
    for (auto& each : codes.at) each.bits = __byte_perm(each.bits, 0, 0x3120);
#pragma unroll
    for (int i = 0; i < 8; ++i) steps.at[i / 4].at[i % 4] = widen(codes.at[i / 2], i % 2);
  } else {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const auto b = rows.transposed_b_fragments(key, WIDTH + d + 16 * step);
      steps.at[step] = {{b.at[0], b.at[2], b.at[1], b.at[3]}};
    }
  }
  return steps;
}

// Which of a step's 16 columns is in the upper or lower half of this lane's sums.
__device__ inline int value_column(int half) { return WIDENED ? 2 * quad() + half : quad() + 8 * half; }

// Eight rows, as the `b`s of every step.
struct QueryTile {
  Pack<Operand> at[STEPS][2];
  float growth = 1;  // What row `quad` has been multiplied by.

  __device__ void load(const Arguments& args, const Seat& seat, u32 sequence, int first_row) {
    const int row = first_row + quad();
    const bool real = row < seat.rows;
    const Query* from = &args.query.at(sequence, seat.token(row), seat.head(row), 0);
    constexpr int RUN = !QUERY_ALIGNED ? 1 : WIDENED ? 4 : 2;
    float x[STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i += RUN) {
      const int d = i / 4 * 16 + (WIDENED ? 4 * member() + i % 4 : 2 * member() + i % 2 + i % 4 / 2 * 8);
      const auto run = real && d < HEAD_DIM ? Run<Query, RUN>::load(from, args.query.stride[3], d) : Run<Query, RUN>{};
#pragma unroll
      for (int j = 0; j < RUN; ++j) x[i / 4][i % 4 + j] = to_float(run.at[j]);
    }
    if (WIDENED) growth = growth_for_fp16(x);
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i)
      at[i / 2][i % 2] = pack<Operand>(x[i / 2][i % 2 * 2] * growth, x[i / 2][i % 2 * 2 + 1] * growth);
  }

 private:
  // A bf16 or float32 row may lie anywhere. This power of two takes its largest number to fp16's 2^14.
  __device__ static float growth_for_fp16(const float (&x)[STEPS][4]) {
    float largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) largest = fmaxf(largest, fabsf(x[i / 4][i % 4]));
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, 2));
    return __uint_as_float((u32(2 * 127 + 14) << 23) - (__float_as_uint(largest) & 0x7f800000));
  }
};
