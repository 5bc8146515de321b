// The shared storage of mixed_input.cu: the pipelines through which its producer warps pass data to its consumers, and
// the reader with which a consumer warp gets the weights of its 16 outputs.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/formats/all.cuh"
#include "gemm/hopper/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_tile.cuh"
#include "ptx/wgmma.cuh"

constexpr bool INTEGER = sizeof(In) == 1;
// A TMA box has 128 bytes of each token, which is BOX_K columns and takes four wgmmas.
constexpr int TILES = OUTPUTS / 16, BOX_K = 128 / sizeof(In), STAGE_K = BOX_K * DEPTH;
// A tile's codes come in parts of 16 bytes a lane, each of which has PART_K columns.
constexpr int PART_K = 256 / Format::BITS;

using Group = GroupScales<Format>;
using Groups = StageGroups<STAGE_K>;
using PipelineState = Pipeline<STAGES>::State;
using Accumulators = float[TOKENS / 2];

// An array that only some formats have. For the others it takes one byte.
template <bool PRESENT, class Array> struct Optional {
  static constexpr u32 BYTES = sizeof(Array);
  Array at;
};
template <class Array> struct Optional<false, Array> {
  static constexpr u32 BYTES = 0;
  static Array at;  // This is only declared, so that the discarded branch of an `if constexpr` may name it.
};

struct Stage {
  TmaTile<TOKENS, MULTICAST> tokens[DEPTH];
  uint4 codes[TILES][STAGE_K / PART_K][32];
  Optional<Format::HAS_SCALES, Vector<Format::Scale, 2>[TILES][Groups::COUNT][8]> scales;
  Optional<Format::HAS_ZEROS, u16[TILES][Groups::COUNT][8]> zeros;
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

  __device__ Codes codes(int offset) const {
    auto words_of = [&](u32 lane, int part) { return stage().codes[tile][offset / 64 * (64 / PART_K) + part][lane]; };
    return Format::fragment_codes<In>(words_of);
  }

  __device__ Group group(int stage_start, int offset) const {
    const u32 index = Groups::index(stage_start, offset);
    u32 zeros = 0;
    Vector<Format::Scale, 2> scales = {};
    if constexpr (Format::HAS_ZEROS) zeros = stage().zeros.at[tile][index][quad_id()];
    if constexpr (Format::HAS_SCALES) scales = stage().scales.at[tile][index][quad_id()];
    return {{scales.at[0], scales.at[1]}, {zeros & 0xff, zeros >> 8}};
  }
};
