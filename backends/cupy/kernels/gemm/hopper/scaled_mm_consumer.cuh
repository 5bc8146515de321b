// The consumer of scaled_mm.cu: the wgmma mainloop for 8-bit operands, and the epilogue's arithmetic. Each warp holds
// the accumulators of 16 tokens by all the tile's outputs.
#pragma once
#include "gemm/hopper/scaled_mm_storage.cuh"
#include "ptx/wgmma.cuh"

using Accumulators = Accumulator[OUTPUTS / 2];

// These are a lane's block scales for one stage.
struct StageScales {
  float tokens[DEPTH][2], outputs[DEPTH][OUTPUTS / OUTPUTS_PER_SCALE];

  __device__ float of(int d, int lower, int output) const {
    return BLOCK_SCALES ? tokens[d][lower] * outputs[d][output / OUTPUTS_PER_SCALE] : 1;
  }
};

struct Consumer {
  SharedStorage& shared;
  Epilogue& epilogue;
  int first_row, steps;
  PipelineState state;
  Pipeline<2>::State scales_state;

  // In this mainloop the tensor cores accumulate over all of K.
  template <class T> __device__ void accumulate(T (&acc)[OUTPUTS / 2]) {
    static_assert(STAGES >= 2, "a stage is released during the next");
    PipelineState previous;
    fence_operand(acc);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      shared.pipeline.consumer_wait(state);
      wgmma_fence();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) wgmma(acc, tokens(d), weights(d, 0), true);
      wgmma_commit();
      wgmma_wait<1>();
      if (step) shared.pipeline.consumer_release(previous);
      epilogue.store_one_deferred();
      previous = state;
    }
    wgmma_wait<0>();
    fence_operand(acc);
    shared.pipeline.consumer_release(previous);
  }

  // This mainloop accumulates in two levels. The tensor cores' fp8 accumulators keep only about 14 bits, so after each
  // 128 columns they are promoted to float32, where block scales apply. That is done for a subtile of WGMMA_N outputs
  // at a time. Where registers allow, the next subtile's wgmma is in flight meanwhile (AHEAD).
  template <class T> __device__ void accumulate_promoted(T (&acc)[OUTPUTS / 2]) {
    constexpr int SUBTILES_N = OUTPUTS / WGMMA_N, SUBTILES = DEPTH * SUBTILES_N;
    constexpr int AHEAD = SUBTILES > 1 && OUTPUTS / 2 + WGMMA_N <= 176;
    T partials[1 + AHEAD][WGMMA_N / 2] = {};
    auto issue = [&](int subtile) {
      auto& partial = partials[subtile % (1 + AHEAD)];
      fence_operand(partial);
      wgmma_fence();
      wgmma(partial, tokens(subtile / SUBTILES_N), weights(subtile / SUBTILES_N, subtile % SUBTILES_N * WGMMA_N),
            false);
      wgmma_commit();
    };
    // The scales are read one step ahead, as shared memory answers slowly while wgmma reads it.
    StageScales next = read_scales(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      const StageScales scales = next;
      shared.pipeline.consumer_wait(state);
      if (AHEAD) issue(0);
#pragma unroll
      for (int subtile = 0; subtile < SUBTILES; ++subtile) {
        const int first = subtile % SUBTILES_N * WGMMA_N;
        if (subtile + AHEAD < SUBTILES) issue(subtile + AHEAD);
        if (subtile == SUBTILES - 1) next = read_scales(step + 1);
        if (subtile + AHEAD < SUBTILES)
          wgmma_wait<AHEAD>();
        else
          wgmma_wait<0>();
        auto& partial = partials[subtile % (1 + AHEAD)];
        fence_operand(partial);
        if (subtile == SUBTILES - 1) __syncwarp(), shared.pipeline.consumer_release(state);
#pragma unroll
        for (int i = 0; i < WGMMA_N / 2; ++i)
          acc[first / 2 + i] += partial[i] * scales.of(subtile / SUBTILES_N, i / 2 % 2, first + i / 4 * 8);
      }
    }
  }

  template <bool PROMOTE = PROMOTED> __device__ void mainloop(Accumulators& acc) {
    if constexpr (PROMOTE)
      accumulate_promoted(acc);
    else
      accumulate(acc);
  }

  // A warpgroup that has no token in this tile must still wait for each stage and release it.
  __device__ void skip_tile() {
    for (int step = 0; step < steps; ++step, state.advance()) {
      read_scales(step);
      shared.pipeline.consumer_wait(state);
      __syncwarp();
      shared.pipeline.consumer_release(state);
    }
  }

  // Applies the zero points, scales and bias, and hands the results to the epilogue.
  __device__ void store_tile(const Accumulators& acc, int first_token, int tokens, int first_output) const {
    const EpilogueInputs& inputs = shared.epilogue_inputs;
    const float token_scales[] = {inputs.token_scales[row(0)], inputs.token_scales[row(1)]};
    auto values = [&](int first_column, int lower) {
      const int column = first_column + 2 * lane_in_quad();
      const auto output = inputs.outputs[column / 2];
      float pair[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Accumulator sum = acc[first_column / 2 + 2 * lower + i];
        pair[i] = sum;
        if (ZERO_POINTS) pair[i] = i64(sum) - i64(inputs.zero_points[row(lower)]) * inputs.weight_sums[column + i];
        pair[i] = pair[i] * token_scales[lower] * output.scale[i] + output.bias[i];
      }
      return pack<Out>(pair[0], pair[1]);
    };
    epilogue.store(values, first_token + first_row, tokens - first_row, first_output);
  }

  __device__ int row(int lower) const { return (first_row + quad_id() + 8 * lower) % TOKENS; }
  __device__ const Stage& stage() const { return shared.stages[state.index]; }
  __device__ SmemDescriptor tokens(int d) const { return SmemDescriptor(stage().tokens[d].bytes[first_row & -64]); }
  __device__ SmemDescriptor weights(int d, int row) const { return SmemDescriptor(stage().weights[d].bytes[row]); }

  __device__ StageScales read_scales(u32 step) {
    StageScales read = {};
    if (!BLOCK_SCALES || step == steps) return read;
    const int block = step * DEPTH % SCALE_BLOCKS;
    if (block == 0) shared.scales_pipeline.consumer_wait(scales_state);
    const BlockScales& scales = shared.block_scales[scales_state.index];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      read.tokens[d][0] = scales.tokens[row(0)][block + d], read.tokens[d][1] = scales.tokens[row(1)][block + d];
#pragma unroll
      for (int i = 0; i < OUTPUTS / OUTPUTS_PER_SCALE; ++i) read.outputs[d][i] = scales.outputs[i][block + d];
    }
    if (block + DEPTH == SCALE_BLOCKS || step + 1 == steps) {
      shared.scales_pipeline.empty[scales_state.index].arrive();
      scales_state.advance();
    }
    return read;
  }
};
