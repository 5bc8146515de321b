// A warp's part in multiplying a tile of 8-bit operands: 16 tokens by all the tile's outputs.
#pragma once
#include "gemm/hopper/scaled_mm_storage.cuh"
#include "ptx/wgmma.cuh"

using Sums = Sum[OUTPUTS / 2];

// A lane's block scales for one stage.
struct StepScales {
  float tokens[DEPTH][2], outputs[DEPTH][OUTPUTS / SPAN];

  __device__ float of(int d, int lower, int output) const {
    return BLOCK_SCALES ? tokens[d][lower] * outputs[d][output / SPAN] : 1;
  }
};

struct Multiplier {
  Shared& shared;
  Outbox& outbox;
  int first_row, steps;
  Turn turn;
  Ring<2>::Turn scales_turn;

  // The tensor cores keep the sums over all of K.
  template <class T> __device__ void accumulate(T (&sums)[OUTPUTS / 2]) {
    static_assert(STAGES >= 2, "a stage is released during the next");
    Turn previous;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, turn.advance()) {
      shared.ring.wait_until_full(turn);
      begin_wgmmas();
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) wgmma(sums, tokens(d), weights(d, 0), true);
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (step) shared.ring.release(previous);
      outbox.post_one();
      previous = turn;
    }
    wait_for_wgmmas<0>();
    pin(sums);
    shared.ring.release(previous);
  }

  // The tensor cores' fp8 sums keep about 14 bits, so after each 128 columns they move to float32, where block scales
  // apply. That goes a piece of WGMMA_N outputs at a time; where registers allow, the next piece is under way.
  template <class T> __device__ void accumulate_promoted(T (&sums)[OUTPUTS / 2]) {
    constexpr int ACROSS = OUTPUTS / WGMMA_N, PIECES = DEPTH * ACROSS;
    constexpr int AHEAD = PIECES > 1 && OUTPUTS / 2 + WGMMA_N <= 176;
    T partials[1 + AHEAD][WGMMA_N / 2] = {};
    auto start = [&](int piece) {
      auto& partial = partials[piece % (1 + AHEAD)];
      pin(partial);
      begin_wgmmas();
      wgmma(partial, tokens(piece / ACROSS), weights(piece / ACROSS, piece % ACROSS * WGMMA_N), false);
      commit_wgmmas();
    };
    StepScales next = read_scales(0);  // A step ahead, as shared memory answers slowly while wgmma reads it.
#pragma unroll 1
    for (int step = 0; step < steps; ++step, turn.advance()) {
      const StepScales scales = next;
      shared.ring.wait_until_full(turn);
      if (AHEAD) start(0);
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const int first = piece % ACROSS * WGMMA_N;
        if (piece + AHEAD < PIECES) start(piece + AHEAD);
        if (piece == PIECES - 1) next = read_scales(step + 1);
        if (piece + AHEAD < PIECES)
          wait_for_wgmmas<AHEAD>();
        else
          wait_for_wgmmas<0>();
        auto& partial = partials[piece % (1 + AHEAD)];
        pin(partial);
        if (piece == PIECES - 1) __syncwarp(), shared.ring.release(turn);
#pragma unroll
        for (int i = 0; i < WGMMA_N / 2; ++i)
          sums[first / 2 + i] += partial[i] * scales.of(piece / ACROSS, i / 2 % 2, first + i / 4 * 8);
      }
    }
  }

  template <bool PROMOTE = PROMOTED> __device__ void multiply(Sums& sums) {
    if constexpr (PROMOTE)
      accumulate_promoted(sums);
    else
      accumulate(sums);
  }

  // For a warpgroup that has no token in this tile.
  __device__ void pass() {
    for (int step = 0; step < steps; ++step, turn.advance()) {
      read_scales(step);
      shared.ring.wait_until_full(turn);
      __syncwarp();
      shared.ring.release(turn);
    }
  }

  __device__ void finish(const Sums& sums, int first_token, int tokens, int first_output) const {
    const Terms& terms = shared.terms;
    const float token_scales[] = {terms.token_scales[row(0)], terms.token_scales[row(1)]};
    auto values = [&](int first_column, int lower) {
      const int column = first_column + 2 * member();
      const auto output = terms.outputs[column / 2];
      float pair[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Sum sum = sums[first_column / 2 + 2 * lower + i];
        pair[i] = sum;
        if (ZERO_POINTS) pair[i] = i64(sum) - i64(terms.zero_points[row(lower)]) * terms.weight_sums[column + i];
        pair[i] = pair[i] * token_scales[lower] * output.scale[i] + output.bias[i];
      }
      return pack<Out>(pair[0], pair[1]);
    };
    outbox.send(values, first_token + first_row, tokens - first_row, first_output);
  }

  __device__ int row(int lower) const { return (first_row + quad() + 8 * lower) % TOKENS; }
  __device__ Operand tokens(int d) const { return Operand(shared.stages[turn.slot].tokens[d].bytes[first_row & -64]); }
  __device__ Operand weights(int d, int row) const { return Operand(shared.stages[turn.slot].weights[d].bytes[row]); }

  __device__ StepScales read_scales(u32 step) {
    StepScales read = {};
    if (!BLOCK_SCALES || step == steps) return read;
    const int block = step * DEPTH % SCALE_BLOCKS;
    if (block == 0) shared.scales_ring.wait_until_full(scales_turn);
    const BlockScales& scales = shared.block_scales[scales_turn.slot];
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      read.tokens[d][0] = scales.tokens[row(0)][block + d], read.tokens[d][1] = scales.tokens[row(1)][block + d];
#pragma unroll
      for (int i = 0; i < OUTPUTS / SPAN; ++i) read.outputs[d][i] = scales.outputs[i][block + d];
    }
    if (block + DEPTH == SCALE_BLOCKS || step + 1 == steps) {
      shared.scales_ring.empty[scales_turn.slot].arrive();
      scales_turn.advance();
    }
    return read;
  }
};
