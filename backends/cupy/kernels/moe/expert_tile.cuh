// What both expert GEMMs share: their arguments, a block's tile, and the arithmetic of the epilogue.
//
// A layer runs a GEMM twice. The first is GATED: it gathers the tokens, and half of a tile's OUTPUTS are gate rows and
// half are the matching up rows, so that its epilogue applies the gating. The second reads those results, and its
// epilogue applies the routing weights. Both write one row for each pair (pairs.cuh).
#pragma once
#include "moe/gating.cuh"
#include "moe/pairs.cuh"
#include "ptx/convert.cuh"

constexpr int HALF = OUTPUTS / 2;
// A tile's weights are one run of adjacent rows, or if GATED two. A run must start on a multiple of 16. Where the up
// rows do not, their run starts UP_SHIFT rows early, and so a tile yields 16 columns fewer.
constexpr int RUN_ROWS = GATED ? HALF : OUTPUTS, RESULT_COLUMNS = RUN_ROWS - (UP_SHIFT ? 16 : 0);
constexpr int UP_OFFSET = HALF + UP_SHIFT;

struct ExpertGemm {
  Pairs pairs;
  View<const RoutingWeight, 2> routing_weights;
  View<const In, 2> tokens;
  View<const float, 2> token_scales;   // [token, block of K], for 8-bit tokens
  View<const float, 3> weight_scales;  // [expert, output or block of N, block of K], if the format has them
  View<const Bias, 2> bias;
  Out* out;
  i64 n, k;  // A weight has n rows. The launcher keeps both small enough for int.

  __device__ int result_width() const { return GATED ? n / 2 : n; }
  __device__ u32 column_tiles() const { return ceil_div<u32>(result_width(), RESULT_COLUMNS); }

  // Returns the row of `tokens` that a pair's row multiplies. They are the layer's input if it GATHERS.
  __device__ int source(int row) const { return GATHERS ? pairs.pair(row) / TOP_K : row; }
};

// Tiles are numbered along the outputs first. So blocks that run together share tokens and weights in L2, and the tiles
// that a routing does not need come last.
struct ExpertTile : TokenTile {
  int first_column;

  template <bool EARLY = false> __device__ static ExpertTile at(const ExpertGemm& gemm, u32 index) {
    return {gemm.pairs.tile<EARLY>(index / gemm.column_tiles()), int(index % gemm.column_tiles() * RESULT_COLUMNS)};
  }

  // Returns the expert's output that is the tile's `row`. Past the edge of the weight it repeats the last one.
  __device__ int output(const ExpertGemm& gemm, int row) const {
    return minimum<int>(first_column + row / RUN_ROWS * (gemm.n / 2 - UP_SHIFT) + row % RUN_ROWS, gemm.n - 1);
  }

  // Returns that output's row among those of all experts. Prepacking pads each expert to whole tiles of 16 rows.
  __device__ i64 stacked_output(const ExpertGemm& gemm, int row) const {
    return expert * (PREPACKED ? 16 * ceil_div<i64>(gemm.n, 16) : gemm.n) + output(gemm, row);
  }
};

// These wait in shared memory, as in the epilogue each would cost a round trip to global memory.
struct alignas(16) EpilogueInputs {
  ExpertTile tile;
  float token_scales[TOKENS], routing_weights[TOKENS], output_scales[OUTPUTS], bias[OUTPUTS];

  // The block's first THREADS threads call this. Decoded weights are too small by `output_factor`.
  template <int THREADS> __device__ void load(const ExpertGemm& gemm, const ExpertTile& from, float output_factor) {
    if (threadIdx.x == 0) tile = from;
    for (int i = threadIdx.x; i < from.rows; i += THREADS) {
      const int row = from.first_row + i;
      if constexpr (TOKEN_SCALES) token_scales[i] = gemm.token_scales.at(gemm.source(row), 0);
      if constexpr (!GATED) {
        const u32 pair = gemm.pairs.pair(row);
        routing_weights[i] = to_float(gemm.routing_weights.at(pair / TOP_K, pair % TOP_K));
      }
    }
    for (int i = threadIdx.x; i < OUTPUTS; i += THREADS) {
      const int output = from.output(gemm, i);
      if constexpr (OUTPUT_SCALES) output_scales[i] = gemm.weight_scales.at(from.expert, output, 0) * output_factor;
      bias[i] = gemm.bias.data ? to_float(gemm.bias.at(from.expert, output)) : 0;
    }
  }

  // Returns one result. `sum_of(half)` is the sum over K for the tile's row `column + half * UP_OFFSET`.
  template <class SumOf> __device__ float result(int token, int column, SumOf sum_of) const {
    const float first = linear(sum_of(0), token, column);
    if constexpr (GATED)
      return Gating::apply(first, linear(sum_of(1), token, column + UP_OFFSET));
    else
      return first * routing_weights[token];
  }

 private:
  __device__ float linear(float sum, int token, int row) const {
    return sum * (TOKEN_SCALES ? token_scales[token] : 1) * (OUTPUT_SCALES ? output_scales[row] : 1) + bias[row];
  }
};
