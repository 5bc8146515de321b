// The token loaders of mixed_input.cu. Each gives a stage's tokens in the order of the weight's columns, either by
// streaming them or by a fused act-order gather.
#pragma once
#include "gemm/multistage.cuh"

struct TokenViews {
  View<const In, 2> values;
  const float* scales;  // Only int8 tokens have scales.
  View<const u32, 2> order;
};

using TokenLoader = TileLoader<In, TOKENS, STAGE_K, TOKEN_COPY_BYTES, THREADS>;

// These tokens are in the weight's order already, and stream through the pipeline with the weights.
struct StreamedTokens {
  using Stage = TokenLoader::SmemTile;
  struct Resident {};

  TokenLoader loader;

  __device__ StreamedTokens(const TokenViews& tokens, const BlockTile& tile, Resident&)
      : loader(tokens.values, tile.first_token, tile.tokens, tile.last_k) {}

  __device__ void prefetch(int) const {}
  __device__ void prologue() const {}
  __device__ void load(Stage& stage, int k) const { loader.load(stage, k); }
  __device__ const Stage& smem_tile(Stage& stage, int, int) const { return stage; }
};

// This serves act-order with very few tokens, where a separate gather kernel would cost a quarter of the time. The
// tokens, of INPUT_COLUMNS each, stay in shared memory, and the order streams with the weights. Each warp gathers its
// own columns.
struct GatheredTokens {
  using OrderLoader = TileLoader<u32, 1, STAGE_K, 16, THREADS>;
  struct Stage {
    OrderLoader::SmemTile order;
    TokenLoader::SmemTile gathered;
  };
  struct alignas(16) Resident {
    In at[TOKENS][maximum(INPUT_COLUMNS, 1)];
  };

  OrderLoader loader;
  View<const In, 2> values;
  Resident& resident;
  int tokens, last_k;

  __device__ GatheredTokens(const TokenViews& views, const BlockTile& tile, Resident& resident)
      : loader(views.order, 0, 1, tile.last_k), values(views.values), resident(resident),
        tokens(tile.first_k < tile.last_k ? tile.tokens : 0), last_k(tile.last_k) {}

  __device__ void prefetch(int k) const { loader.prefetch_first(k); }

  // These copies are committed with those of the first stage.
  __device__ void prologue() const {
    constexpr int VEC_SIZE = 16 / sizeof(In);
    for (int token = 0; token < tokens; ++token)
      for (int column = threadIdx.x * VEC_SIZE; column < INPUT_COLUMNS; column += THREADS * VEC_SIZE)
        cp_async<16>(&resident.at[token][column], &values.at(token, 0) + column, true);
  }

  __device__ void load(Stage& stage, int k) const { loader.load(stage.order, k); }

  __device__ const TokenLoader::SmemTile& smem_tile(Stage& stage, int stage_start, int offset) const {
    static_assert(INPUT_COLUMNS == 0 || ROW_WARPS == 1, "no other warp may gather the same columns");
    using Four = Vector<In, 4>;
    const int column = offset + 4 * lane_id();
    const uint4 order = stage.order.at<uint4>(stage.order.offset(0, column));
    const u32 sources[] = {order.x, order.y, order.z, order.w};
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
      Four four = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (sources[i] < INPUT_COLUMNS && stage_start + column < last_k) four.at[i] = resident.at[token][sources[i]];
      *reinterpret_cast<Four*>(stage.gathered.bytes + stage.gathered.offset(token, column)) = four;
    }
    __syncwarp();
    return stage.gathered;
  }
};
