// One warp's running attention for 16 query heads, taking 16 keys at a time. Logits are in base 2.
#pragma once
#include "tile.cuh"

// Finite, so that a warp that has seen no key subtracts it from itself without making NaN.
constexpr float LOWEST = -3e38f;

template <class T, int WIDTH> struct OnlineSoftmax {
  // A lane holds two heads: quad and quad + 8.
  float maximum[2] = {LOWEST, LOWEST};
  float total[2] = {};  // Of this lane's keys alone, until `finish`.
  float sums[WIDTH / 8][4] = {};

  template <class Queries, class Cache>
  __device__ void add(const Queries& queries, const Cache& keys, const Cache& values, int live_keys, float scale) {
    float weights[2][4] = {};
#pragma unroll
    for (int d = 0; d < WIDTH; d += 32) {
      const Fragment<T> low = queries.a_fragment(0, d), high = queries.a_fragment(0, d + 16);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Fragment<T> b = keys.b_fragments(8 * j, d);
        mma(weights[j], low, b.at[0], b.at[1]);
        mma(weights[j], high, b.at[2], b.at[3]);
      }
    }

    Fragment<T> a;
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float logits[4], highest = maximum[head];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool live = i / 2 * 8 + 2 * member() + i % 2 < live_keys;
        logits[i] = live ? weights[i / 2][2 * head + i % 2] * scale : -__int_as_float(0x7f800000);
        highest = fmaxf(highest, logits[i]);
      }
      highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, 2));
      shift_to(highest, head);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float x = exp2f(logits[2 * j] - highest), y = exp2f(logits[2 * j + 1] - highest);
        total[head] += x + y;
        a.at[2 * j + head] = pack<T>(x, y);
      }
    }

#pragma unroll
    for (int d = 0; d < WIDTH; d += 16) {
      const Fragment<T> b = values.transposed_b_fragments(0, d);
      mma(sums[d / 8], a, b.at[0], b.at[1]);
      mma(sums[d / 8 + 1], a, b.at[2], b.at[3]);
    }
  }

  __device__ void shift_to(float highest, int head) {
    const float shrink = exp2f(maximum[head] - highest);
    maximum[head] = highest;
    total[head] *= shrink;
#pragma unroll
    for (int i = 0; i < WIDTH / 8; ++i) {
      sums[i][2 * head] *= shrink;
      sums[i][2 * head + 1] *= shrink;
    }
  }

  // The same numbers by head, for shared memory.
  struct Summary {
    float maximum[16], total[16], sums[16][WIDTH + 8];
  };

  __device__ void finish(Summary& summary) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const int row = quad() + 8 * head;
      total[head] += __shfl_xor_sync(WHOLE_WARP, total[head], 1);
      total[head] += __shfl_xor_sync(WHOLE_WARP, total[head], 2);
      if (member() == 0) {
        summary.maximum[row] = maximum[head];
        summary.total[row] = total[head];
      }
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) {
        summary.sums[row][8 * i + 2 * member()] = sums[i][2 * head];
        summary.sums[row][8 * i + 2 * member() + 1] = sums[i][2 * head + 1];
      }
    }
  }
};
