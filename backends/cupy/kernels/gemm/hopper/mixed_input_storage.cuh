// The shared storage of mixed_input.cu: the pipelines through which its producer warps pass data to its consumers, and
// the reader with which a consumer warp gets the weights of its 16 outputs.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_tile.cuh"
#include "gemm/hopper/tma_weights.cuh"
#include "ptx/wgmma.cuh"

constexpr bool INTEGER = sizeof(In) == 1;
// A TMA box has 128 bytes of each token, which is BOX_K columns and takes four wgmmas.
constexpr int TILES = OUTPUTS / 16, BOX_K = 128 / sizeof(In), STAGE_K = BOX_K * DEPTH;

using Group = GroupScales<Format>;
using PipelineState = Pipeline<STAGES>::State;
using Accumulators = float[TOKENS / 2];
using StageWeights = TmaWeights<Format, TILES, STAGE_K>;

struct Stage {
  TmaTile<TOKENS, MULTICAST> tokens[DEPTH];
  StageWeights weights;
};

struct EpilogueInputs {
  union {  // No kernel has both.
    float2 token_scales[INTEGER ? TOKENS / 2 : 1];
    float output_scales[Format::HAS_OUTPUT_SCALES ? OUTPUTS : 1];
  };
  float bias[OUTPUTS];
};

// The launcher's `WgmmaTiling.shared_bytes` computes its size.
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

  __device__ Codes codes(int offset) const { return stage().weights.codes<In>(tile, offset); }
  __device__ Group group(int stage_start, int offset) const { return stage().weights.group(tile, stage_start, offset); }
};
