// The consumers of mixed_input.cu: wgmma mainloops that dequantize the weights in registers. Each warp holds the
// accumulators of 16 outputs by all the tile's tokens.
#pragma once
#include "gemm/hopper/mixed_input_storage.cuh"

using Normalizer = RowNormalizer<Format, In>;

// For 16-bit tokens the weights are scaled and rounded to that type, so the tensor cores accumulate over all of K. The
// fragments are double-buffered in registers: one batch is dequantized while the other is multiplied.
template <class T> struct FloatConsumer : StageReader {
  __device__ void mainloop(Accumulators& acc, const Normalizer& normalizer) {
    constexpr int BATCH = DEPTH % 2 ? 2 : 4, SCALES = ceil_div(STAGE_K, K_PER_SCALE);
    Fragment<T> weights[2][BATCH] = {};
    static_assert(STAGES >= 2, "a stage is released during the next");
    PipelineState previous;
    fence_operand(acc);
#pragma unroll 1
    for (int start = first_k; start < last_k; start += STAGE_K, state.advance()) {
      shared.pipeline.consumer_wait(state);
      Codes boxes[DEPTH];
      Group groups[SCALES];
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) boxes[d] = codes(64 * d);
#pragma unroll
      for (int i = 0; i < SCALES; ++i) groups[i] = normalizer.normalize(group(start, K_PER_SCALE * i));
#pragma unroll
      for (int first = 0; first < 4 * DEPTH; first += BATCH) {
        auto& batch = weights[first / BATCH % 2];
#pragma unroll
        for (int step = first; step < first + BATCH; ++step)
          batch[step - first] = Format::dequantize<T>(boxes[step / 4], step % 4, groups[16 * step / K_PER_SCALE]);
        fence_operand(batch);
        wgmma_fence();
#pragma unroll
        for (int step = first; step < first + BATCH; ++step)
          wgmma(acc, batch[step - first], SmemDescriptor(&stage().tokens[step / 4]), step % 4, true);
        wgmma_commit();
        wgmma_wait<1>();
        fence_operand(weights[(first / BATCH + 1) % 2]);
        if (first == 0 && start > first_k) shared.pipeline.consumer_release(previous);
      }
      previous = state;
    }
    wgmma_wait<0>();
    fence_operand(acc), fence_operand(weights[1]);
    shared.pipeline.consumer_release(previous);
  }
};

// For W4A8 the tensor cores see code - zero. After each K_PER_SCALE columns their exact sums are scaled and promoted to
// float32. That is done for a subtile of WGMMA_N tokens at a time, while the next subtile's wgmma is in flight.
template <class MmaAccumulator> struct IntegerConsumer : StageReader {
  __device__ void mainloop(Accumulators& acc, const Normalizer&) {
    MmaAccumulator partials[2][WGMMA_N / 2] = {};
#pragma unroll 1
    for (int start = first_k; start < last_k; start += STAGE_K, state.advance()) {
      shared.pipeline.consumer_wait(state);
#pragma unroll
      for (int offset = 0; offset < STAGE_K; offset += K_PER_SCALE)
        multiply_group<K_PER_SCALE / 32>(acc, partials, start, offset);
      // No wgmma waited for the last scales, so a fence must order their read before TMA overwrites them.
      fence_proxy_async();
      __syncwarp();
      shared.pipeline.consumer_release(state);
    }
  }

  template <int STEPS, class Partials>
  __device__ void multiply_group(Accumulators& acc, Partials& partials, int stage_start, int offset) {
    constexpr int SUBTILES = TOKENS / WGMMA_N;
    const Group g = group(stage_start, offset);
    const Codes halves[] = {codes(offset), codes(offset + K_PER_SCALE / 128 * 64)};
    Fragment<Int8> weights[STEPS];
    auto issue = [&](int subtile) {
      const SmemDescriptor tokens(stage().tokens[offset / 128].bytes[subtile * WGMMA_N]);
      fence_operand(partials[subtile % 2]);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int i = 0; i < 4 && subtile == 0; ++i) {
          const u32 word = halves[step / 2].at[(offset / 16 + 2 * step + i / 2) % 4][i % 2];
          weights[step].at[i] = int8_difference(word, g.zero[i % 2]);
        }
        if (subtile == 0) fence_operand(weights[step]);
        if (subtile == 0 || step == 0) wgmma_fence();
        wgmma(partials[subtile % 2], weights[step], tokens, offset / 32 % 4 + step, step);
      }
      wgmma_commit();
    };
    issue(0);
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      if (subtile + 1 < SUBTILES)
        issue(subtile + 1), wgmma_wait<1>();
      else
        wgmma_wait<0>(), fence_operand(weights);
      fence_operand(partials[subtile % 2]);
#pragma unroll
      for (int i = 0; i < WGMMA_N / 2; ++i)
        acc[subtile * WGMMA_N / 2 + i] += partials[subtile % 2][i] * to_float(g.scale[i / 2 % 2]);
    }
  }
};
