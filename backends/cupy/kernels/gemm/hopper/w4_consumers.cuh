// A warp's part in multiplying a tile by 4-bit weights: 16 outputs by all the tile's tokens.
#pragma once
#include "gemm/hopper/w4_storage.cuh"

// Weights are scaled and rounded to the tokens' type, so the tensor cores keep the sums over all of K. Registers hold
// two batches of weights: one is expanded while the other is multiplied.
template <class T> struct FloatMultiplier : StageReader {
  __device__ void multiply(Sums& sums) {
    constexpr int BATCH = DEPTH % 2 ? 2 : 4, SPANS = ceil_div(STAGE_K, SPAN);
    Fragment<T> weights[2][BATCH] = {};
    static_assert(STAGES >= 2, "a stage is released during the next");
    Turn previous;
    pin(sums);
#pragma unroll 1
    for (int start = first_k; start < last_k; start += STAGE_K, turn.advance()) {
      shared.ring.wait_until_full(turn);
      Codes lines[DEPTH];
      Group groups[SPANS];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) lines[d] = codes(64 * d);
#pragma unroll
      for (int i = 0; i < SPANS; ++i) groups[i] = group(start, SPAN * i);
#pragma unroll
      for (int first = 0; first < 4 * DEPTH; first += BATCH) {
        auto& batch = weights[first / BATCH % 2];
#pragma unroll
        for (int i = 0; i < 4 * BATCH; ++i) {
          const int step = first + i / 4;
          const Group& g = groups[16 * step / SPAN];
          batch[i / 4].at[i % 4] = dequantize<T>(lines[step / 4].at[step % 4][i % 4], g.zero[i % 2], g.scale[i % 2]);
        }
        pin(batch);
        begin_wgmmas();
#pragma unroll
        for (int step = first; step < first + BATCH; ++step)
          wgmma(sums, batch[step - first], Operand(&stage().tokens[step / 4]), step % 4, true);
        commit_wgmmas();
        wait_for_wgmmas<1>();
        pin(weights[(first / BATCH + 1) % 2]);
        if (first == 0 && start > first_k) shared.ring.release(previous);
      }
      previous = turn;
    }
    wait_for_wgmmas<0>();
    pin(sums), pin(weights[1]);
    shared.ring.release(previous);
  }
};

// The tensor cores see code - zero. After each span their exact sums are scaled and added in float32, a piece of
// WGMMA_N tokens at a time, while the next piece is under way.
template <class Partial> struct IntegerMultiplier : StageReader {
  __device__ void multiply(Sums& sums) {
    Partial partials[2][WGMMA_N / 2] = {};
#pragma unroll 1
    for (int start = first_k; start < last_k; start += STAGE_K, turn.advance()) {
      shared.ring.wait_until_full(turn);
#pragma unroll
      for (int offset = 0; offset < STAGE_K; offset += SPAN) multiply_span<SPAN / 32>(sums, partials, start, offset);
      show_to_copy_engine();  // No wgmma waited for the last scales, which must be read before they are overwritten.
      __syncwarp();
      shared.ring.release(turn);
    }
  }

  template <int STEPS, class Partials>
  __device__ void multiply_span(Sums& sums, Partials& partials, int stage_start, int offset) {
    constexpr int PIECES = TOKENS / WGMMA_N;
    const Group g = group(stage_start, offset);
    const Codes halves[] = {codes(offset), codes(offset + SPAN / 128 * 64)};
    Fragment<Int8> weights[STEPS];
    auto start = [&](int piece) {
      const Operand tokens(stage().tokens[offset / 128].bytes[piece * WGMMA_N]);
      pin(partials[piece % 2]);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int i = 0; i < 4 && piece == 0; ++i) {
          const u32 word = halves[step / 2].at[(offset / 16 + 2 * step + i / 2) % 4][i % 2];
          weights[step].at[i] = subtract_zero<Int8>(word, g.zero[i % 2]);
        }
        if (piece == 0) pin(weights[step]);
        if (piece == 0 || step == 0) begin_wgmmas();
        wgmma(partials[piece % 2], weights[step], tokens, offset / 32 % 4 + step, step);
      }
      commit_wgmmas();
    };
    start(0);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece + 1 < PIECES)
        start(piece + 1), wait_for_wgmmas<1>();
      else
        wait_for_wgmmas<0>(), pin(weights);
      pin(partials[piece % 2]);
#pragma unroll
      for (int i = 0; i < WGMMA_N / 2; ++i)
        sums[piece * WGMMA_N / 2 + i] += partials[piece % 2][i] * g.scale[i / 2 % 2];
    }
  }
};
