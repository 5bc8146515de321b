// The results of attention, and the last step of a row, which both flash_attention.cu and combine_splits.cu take.
#pragma once
#include "attention/base2.cuh"
#include "attention/hopper/schedule.cuh"
#include "ptx/convert.cuh"

constexpr int PARTIAL_COLUMNS = 4 * ceil_div(VALUE_DIM, 4);

struct Results {
  Out* out;    // [tokens, heads, VALUE_DIM]
  float* lse;  // [tokens, heads], or null
  View<const Sink, 1> sinks;
  i64 kv_heads;
  Partials partials;

  __device__ i64 index_of(const QueryTile& tile, int kv_head, int row) const {
    return tile.token(row) * (kv_heads * GQA_RATIO) + tile.head(kv_head, row);
  }

  __device__ u32 partial_index_of(int partial, int kv_head, int row) const {
    return (partial * u32(kv_heads) + kv_head) * u32(partials.rows) + row;
  }

  // Adds the head's sink to a row's LSE in base 2. Returns the share of the softmax that is left for the keys.
  __device__ float add_sink(int head, float& row_lse) const {
    if (!sinks.data) return 1;
    const float sink = to_float(sinks.at(head)) * LOG2_E, larger = fmaxf(fmaxf(sink, row_lse), LOWEST);
    const float keys = exp2_approx(row_lse - larger), sum = keys + exp2_approx(sink - larger);
    row_lse = larger + __log2f(sum);
    return sum == 0 ? 0 : __fdividef(keys, sum);
  }
};

// Stores four adjacent columns of a result's row. `column` is a multiple of 4.
__device__ inline void store_columns(Out* row, int column, uint2 values) {
  if constexpr (OUT_ALIGNED) {
    if (column < VALUE_DIM) *reinterpret_cast<uint2*>(row + column) = values;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (column + i < VALUE_DIM) row[column + i] = {u16((i < 2 ? values.x : values.y) >> i % 2 * 16)};
  }
}
