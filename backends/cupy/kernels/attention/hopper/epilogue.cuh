// The epilogue of flash_attention.cu. A task writes its rows of the result or, if it is a split, a partial.
#pragma once
#include "attention/hopper/softmax.cuh"

// Stores the LSE of this thread's two rows, and returns the factors of their outputs.
__device__ inline float2 finish_rows(const Arguments& args, const Task& task, const OnlineSoftmax& softmax, int warp) {
  const Results& results = args.results;
  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float lse;
    factors[half] = softmax.finalize(half, lse) * float(args.v_factor);
    if (VALUE_SCALES == HEAD_SCALES) factors[half] *= to_float(args.value_scales.at(0, 0, task.kv_head));
    const int row = row_in_tile(warp, half);
    const bool stores = row < task.tile.rows && lane_in_quad() == 0;
    if (task.partial >= 0) {
      if (stores) results.partials.lse[results.partial_index_of(task.partial, task.kv_head, row)] = lse;
    } else {
      factors[half] *= results.add_sink(task.tile.head(task.kv_head, row), lse);
      if (stores && results.lse) results.lse[results.index_of(task.tile, task.kv_head, row)] = lse * LN_2;
    }
  }
  return {factors[0], factors[1]};
}

__device__ __forceinline__ void store_output(const Results& results, const Task& task, Output& output, float2 factors,
                                             int warp, int first_column) {
  if (16 * warp >= task.tile.rows) return;
  scale_rows(output, factors);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_in_tile(warp, half);
    const bool valid = row < task.tile.rows;
    auto at = [&](int columns, int i) { return output[columns / 2 + 2 * half + i]; };
    if (task.partial >= 0) {
      float* to = results.partials.out + results.partial_index_of(task.partial, task.kv_head, row) * PARTIAL_COLUMNS;
#pragma unroll
      for (int columns = 0; columns < OUT_COLUMNS; columns += 8)
        if (const int column = first_column + columns + 2 * lane_in_quad(); valid && column < PARTIAL_COLUMNS)
          *reinterpret_cast<float2*>(to + column) = {at(columns, 0), at(columns, 1)};
    } else {
      // Neighbouring lanes swap a pair each, so that a quad writes a whole sector of 16 columns.
      const bool odd = lane_id() % 2;
      uint2 values[OUT_COLUMNS / 16];
#pragma unroll
      for (int columns = 0; columns < OUT_COLUMNS; columns += 16) {
        const u32 left = pack<Out>(at(columns, 0), at(columns, 1)).bits;
        const u32 right = pack<Out>(at(columns + 8, 0), at(columns + 8, 1)).bits;
        const u32 other = __shfl_xor_sync(FULL_MASK, odd ? left : right, 1);
        values[columns / 16] = odd ? uint2{other, right} : uint2{left, other};
      }
      if (!valid) continue;
      Out* to = results.out + results.index_of(task.tile, task.kv_head, row) * VALUE_DIM;
#pragma unroll
      for (int columns = 0; columns < OUT_COLUMNS; columns += 16)
        store_columns(to, first_column + columns + 8 * odd + lane_in_quad() / 2 * 4, values[columns / 16]);
    }
  }
}
