// What the warps of hopper/linear_w4.cu hand to each other in shared memory, and how one reads its 16 outputs' weights.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/hopper/epilogue.cuh"
#include "ptx/wgmma.cuh"
#include "gemm/w4_dequantize.cuh"

constexpr bool INTEGER = sizeof(In) == 1;
// A line is 128 bytes of a token, and takes four wgmmas.
constexpr int TILES = OUTPUTS / 16, LINE_K = 128 / sizeof(In), STAGE_K = LINE_K * DEPTH;

using Groups = StageGroups<STAGE_K>;
using Turn = Ring<STAGES>::Turn;
using Sums = float[TOKENS / 2];

struct Stage {
  BoxTile<TOKENS, SHARERS> tokens[DEPTH];
  uint4 codes[TILES][STAGE_K / 64][32];
  float2 scales[TILES][Groups::COUNT][8];
  u16 zeros[TILES][Groups::COUNT][8];
};

struct Terms {
  float2 token_scales[INTEGER ? TOKENS / 2 : 1];
  float bias[OUTPUTS];
};

// `W4Tiling.shared_bytes` counts it.
struct Shared {
  Stage stages[STAGES];
  Outbox::Trays trays[TILES / SPLITS];
  Mailbox<float4[SPLITS > 1 ? TOKENS / 8 : 1][SPLITS > 1 ? 32 : 1], 1> other_halves[TILES / SPLITS];
  Terms terms;
  Ring<STAGES> ring;
  Ring<1> terms_ring;
};

struct StageReader {
  Shared& shared;
  int tile, first_k, last_k;
  Turn turn;

  __device__ const Stage& stage() const { return shared.stages[turn.slot]; }

  __device__ Codes codes(int offset) const {
    return fragment_codes<In>([&](u32 lane) { return stage().codes[tile][offset / 64][lane]; });
  }

  __device__ Group group(int stage_start, int offset) const {
    const u32 index = Groups::index(stage_start, offset), zeros = stage().zeros[tile][index][quad()];
    const float2 scales = stage().scales[tile][index][quad()];
    return {{scales.x, scales.y}, {zeros & 0xff, zeros >> 8}};
  }
};
