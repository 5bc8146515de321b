// One warp's part of a stage of pipeline.cuh, for int8 or fp8 operands.
#pragma once
#include "gemm/mainloop.cuh"

// Multiplies WARP_K columns of each `Tile`, from `weight_k` and `token_k` on. `also(i, a)` sees the weights' fragments.
template <class Sum, class Weights, class Tokens, class Also>
__device__ void multiply_8bit(WarpSums<Sum>& sums, const Weights& weights, int weight_k, const Tokens& tokens,
                              int token_k, Also also) {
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
        for (int j = 0; j < TOKEN_TILES; ++j) mma(sums[i][j], a, b[j].at[2 * half], b[j].at[2 * half + 1]);
        also(i, a);
      }
  }
}
