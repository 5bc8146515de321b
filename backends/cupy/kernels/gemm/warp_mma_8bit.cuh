// The warp-level MMA for int8 or fp8 operands: one warp's part of a stage (warp_tiling.cuh).
#pragma once
#include "gemm/warp_tiling.cuh"

// Multiplies WARP_K columns of each `Tile`, starting from `weight_k` and `token_k`. It calls `visit(i, a)` with each
// fragment of weights.
template <class Acc, class Weights, class Tokens, class Visitor>
__device__ void warp_mma_8bit(WarpAcc<Acc>& acc, const Weights& weights, int weight_k, const Tokens& tokens,
                              int token_k, Visitor visit) {
#pragma unroll
  for (int k = 0; k < WARP_K; k += 64) {
    Fragment<Code> b[TOKEN_TILES];
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j) b[j] = tokens.b_fragments(8 * j, token_k + k);
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i) {
        const Fragment<Code> a = weights.a_fragment(16 * row_tile(i), weight_k + k + 32 * half);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) mma(acc[i][j], a, b[j].at[2 * half], b[j].at[2 * half + 1]);
        visit(i, a);
      }
  }
}
