// The shared storage of scaled_mm.cu: the pipelines through which its producer warps pass data to its consumers. The
// launcher's `Tiling.shared_bytes` computes its size.
#pragma once
#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_tile.cuh"

constexpr int STAGE_K = 128 * DEPTH;
// This many aligned outputs are sure to share a block scale.
constexpr int OUTPUTS_PER_SCALE = minimum(OUTPUTS & -OUTPUTS, 128);

using WeightTile = TmaTile<OUTPUTS, MULTICAST>;
using PipelineState = Pipeline<STAGES>::State;

// With fewer than 64 tokens, wgmma reads on into whatever follows. That affects only accumulators that are not stored.
struct Stage {
  TmaTile<TOKENS, 1> tokens[DEPTH];
  WeightTile weights[DEPTH];
  static_assert(TOKENS + DEPTH * OUTPUTS >= 64);
};

constexpr int SCALE_BLOCKS = 8;

// A stage of the scales' pipeline covers SCALE_BLOCKS blocks of 128 columns of K.
struct BlockScales {
  float tokens[BLOCK_SCALES ? TOKENS : 1][SCALE_BLOCKS];
  float outputs[BLOCK_SCALES ? OUTPUTS / OUTPUTS_PER_SCALE : 1][SCALE_BLOCKS];
};

// These are the scales, biases and zero points that the epilogue applies to a tile's accumulators.
struct EpilogueInputs {
  struct alignas(16) {
    float scale[2], bias[2];
  } outputs[OUTPUTS / 2];
  float token_scales[TOKENS];
  int zero_points[ZERO_POINTS ? TOKENS : 1], weight_sums[ZERO_POINTS ? OUTPUTS : 1];
};

struct SharedStorage {
  Stage stages[STAGES];
  Epilogue::StagingBuffers staging[TOKENS / 16];
  EpilogueInputs epilogue_inputs;
  Pipeline<STAGES> pipeline;
  Pipeline<1> epilogue_pipeline;
  Pipeline<2> scales_pipeline;
  BlockScales block_scales[2];
};
