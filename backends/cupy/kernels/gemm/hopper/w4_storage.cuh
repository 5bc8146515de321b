// The shared storage of linear_w4.cu: the pipelines through which its producer warps pass data to its consumers, and
// the reader with which a consumer warp gets the weights of its 16 outputs.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_tile.cuh"
#include "gemm/w4_dequantize.cuh"
#include "ptx/wgmma.cuh"

constexpr bool INTEGER = sizeof(In) == 1;
// A TMA box has 128 bytes of each token, which is BOX_K columns and takes four wgmmas.
constexpr int TILES = OUTPUTS / 16, BOX_K = 128 / sizeof(In), STAGE_K = BOX_K * DEPTH;

using Groups = StageGroups<STAGE_K>;
using PipelineState = Pipeline<STAGES>::State;
using Accumulators = float[TOKENS / 2];

struct Stage {
  TmaTile<TOKENS, MULTICAST> tokens[DEPTH];
  uint4 codes[TILES][STAGE_K / 64][32];
  float2 scales[TILES][Groups::COUNT][8];
  u16 zeros[TILES][Groups::COUNT][8];
};

struct EpilogueInputs {
  float2 token_scales[INTEGER ? TOKENS / 2 : 1];
  float bias[OUTPUTS];
};

// The launcher's `W4Tiling.shared_bytes` computes its size.
struct SharedStorage {
  Stage stages[STAGES];
  Epilogue::StagingBuffers staging[TILES / SPLITS];
  DsmemBuffer<float4[SPLITS > 1 ? TOKENS / 8 : 1][SPLITS > 1 ? 32 : 1], 1> split_k[TILES / SPLITS];
  EpilogueInputs epilogue_inputs;
  Pipeline<STAGES> pipeline;
  Pipeline<1> epilogue_pipeline;
};

struct StageReader {
  SharedStorage& shared;
  int tile, first_k, last_k;
  PipelineState state;

  __device__ const Stage& stage() const { return shared.stages[state.index]; }

  __device__ Codes codes(int offset) const {
    return fragment_codes<In>([&](u32 lane) { return stage().codes[tile][offset / 64][lane]; });
  }

  __device__ GroupScales group(int stage_start, int offset) const {
    const u32 index = Groups::index(stage_start, offset), zeros = stage().zeros[tile][index][quad_id()];
    const float2 scales = stage().scales[tile][index][quad_id()];
    return {{scales.x, scales.y}, {zeros & 0xff, zeros >> 8}};
  }
};
