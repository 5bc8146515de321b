// What the warps of hopper/scaled_mm.cu hand to each other in shared memory. `Tiling.shared_bytes` counts it.
#pragma once
#include "gemm/hopper/epilogue.cuh"

constexpr int STAGE_K = 128 * DEPTH;
// The outputs that are sure to share a block scale.
constexpr int SPAN = smaller(OUTPUTS & -OUTPUTS, 128);

using WeightTile = BoxTile<OUTPUTS, SHARERS>;
using Turn = Ring<STAGES>::Turn;

// With fewer than 64 tokens, wgmma reads on into whatever follows. That touches only sums that nobody stores.
struct Stage {
  BoxTile<TOKENS, 1> tokens[DEPTH];
  WeightTile weights[DEPTH];
  static_assert(TOKENS + DEPTH * OUTPUTS >= 64);
};

constexpr int SCALE_BLOCKS = 8;

// For SCALE_BLOCKS blocks of K.
struct BlockScales {
  float tokens[BLOCK_SCALES ? TOKENS : 1][SCALE_BLOCKS], outputs[BLOCK_SCALES ? OUTPUTS / SPAN : 1][SCALE_BLOCKS];
};

// What turns a tile's sums into results.
struct Terms {
  struct alignas(16) {
    float scale[2], bias[2];
  } outputs[OUTPUTS / 2];
  float token_scales[TOKENS];
  int zero_points[ZERO_POINTS ? TOKENS : 1], weight_sums[ZERO_POINTS ? OUTPUTS : 1];
};

struct Shared {
  Stage stages[STAGES];
  Outbox::Trays trays[TOKENS / 16];
  Terms terms;
  Ring<STAGES> ring;
  Ring<1> terms_ring;
  Ring<2> scales_ring;
  BlockScales block_scales[2];
};
