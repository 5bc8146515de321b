// A warp's part in multiplying a tile by 4-bit weights: 16 outputs by all the tile's tokens.
#pragma once
#include "hopper/outbox.cuh"
#include "hopper/wgmma.cuh"
#include "w4_codes.cuh"

constexpr bool INTEGER = sizeof(In) == 1;
// A line is 128 bytes of a token, and takes four wgmmas.
constexpr int TILES = OUTPUTS / 16, LINE_K = 128 / sizeof(In), STAGE_K = LINE_K * DEPTH;

using Groups = StageGroups<STAGE_K>;
using Turn = Ring<STAGES>::Turn;
using Sums = float[TOKENS / 2];

struct Stage {
  BoxTile<TOKENS, CLUSTER> tokens[DEPTH];
  uint4 codes[TILES][STAGE_K / 64][32];
  float2 scales[TILES][Groups::COUNT][8];
  u16 zeros[TILES][Groups::COUNT][8];
};

struct Terms {
  alignas(8) float token_scales[INTEGER ? TOKENS : 2];
  float bias[OUTPUTS];
};

// `W4Tiling.shared_bytes` counts it.
struct Shared {
  Stage stages[STAGES];
  Outbox::Trays trays[TILES];
  Terms terms;
  Ring<STAGES> ring;
  Ring<1> terms_ring;
};

struct StageReader {
  Shared& shared;
  int tile, k;
  Turn turn;

  __device__ const Stage& stage() const { return shared.stages[turn.slot]; }
  __device__ void release(Turn done) { shared.ring.empty[done.slot].arrive_across_cluster(); }

  __device__ Codes codes(int offset) const {
    return fragment_codes<In>([&](u32 lane) { return stage().codes[tile][offset / 64][lane]; });
  }

  __device__ Group group(int stage_start, int offset) const {
    const u32 index = Groups::index(stage_start, offset), zeros = stage().zeros[tile][index][quad()];
    const float2 scales = stage().scales[tile][index][quad()];
    return {{scales.x, scales.y}, {zeros & 0xff, zeros >> 8}};
  }
};

// Weights are scaled and rounded to the tokens' type, so the tensor cores keep the sums over all of K. Registers hold
// two batches of weights: one is expanded while the other is multiplied.
template <class T> struct Multiplier : StageReader {
  __device__ void multiply(Sums& sums) {
    constexpr int BATCH = DEPTH % 2 ? 2 : 4, SPANS = ceil_div(STAGE_K, SPAN);
    Fragment<T> weights[2][BATCH] = {};
    Turn previous;
    pin(sums);
#pragma unroll 1
    for (int start = 0; start < k; start += STAGE_K, turn.advance()) {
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
        if (first == 0 && start) release(previous);
      }
      previous = turn;
    }
    wait_for_wgmmas<0>();
    pin(sums), pin(weights[1]);
    release(previous);
  }
};

// The tensor cores see code - zero. After each span, a piece of WGMMA_N tokens at a time, their exact sums are scaled
// and added in float32.
template <> struct Multiplier<Int8> : StageReader {
  template <int STEPS = SPAN / 32> __device__ void multiply(Sums& sums) {
    int partial[WGMMA_N / 2] = {};
#pragma unroll 1
    for (int start = 0; start < k; start += STAGE_K, turn.advance()) {
      shared.ring.wait_until_full(turn);
#pragma unroll
      for (int offset = 0; offset < STAGE_K; offset += SPAN) {
        const Group g = group(start, offset);
        Fragment<Int8> weights[STEPS];
#pragma unroll
        for (int i = 0; i < 4 * STEPS; ++i) {
          const int column = offset + i / 2 * 16;
          weights[i / 4].at[i % 4] = subtract_zero<Int8>(codes(column).at[column / 16 % 4][i % 2], g.zero[i % 2]);
        }
        pin(weights);
#pragma unroll
        for (int first = 0; first < TOKENS; first += WGMMA_N) {
          const Operand tokens(stage().tokens[offset / 128].bytes[first]);
          pin(partial);
          begin_wgmmas();
#pragma unroll
          for (int step = 0; step < STEPS; ++step) wgmma(partial, weights[step], tokens, offset / 32 % 4 + step, step);
          commit_wgmmas();
          wait_for_wgmmas<0>();
          pin(partial), pin(weights);
          if (offset + SPAN == STAGE_K && first + WGMMA_N == TOKENS) __syncwarp(), release(turn);
#pragma unroll
          for (int i = 0; i < WGMMA_N / 2; ++i) sums[first / 2 + i] += partial[i] * g.scale[i / 2 % 2];
        }
      }
    }
  }
};
