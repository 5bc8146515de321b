// The warp-level MMA for mixed-input operands: one warp's part of a stage (warp_tiling.cuh). Weights of any `Format`
// (formats/format.cuh) are decoded in registers, and multiply floating-point tokens. Int4Format also takes int8 ones.
//
// Where the tokens' type cannot hold code times scale, the tensor cores see only the codes, and a group's scale
// multiplies the accumulators afterwards. The largest tiles have no registers for those partial sums, and so round
// integer weights to the tokens' type.
#pragma once
#include "gemm/formats/promotion.cuh"
#include "gemm/warp_tiling.cuh"

template <class Sum, class T> __device__ void mma_step(Sum (&acc)[4], Fragment<T> a, Fragment<T> b, int step) {
  if constexpr (sizeof(T) == 1)
    mma(acc, a.at[0], a.at[1], b.at[step]);
  else
    mma(acc, a, b.at[step % 2 * 2], b.at[step % 2 * 2 + 1]);
}

// Multiplies WARP_K columns of a stage, from `offset`. `weights` has `codes` and `group`, as in weight_loaders.cuh.
template <class Format, class Weights, class Tokens>
__device__ void warp_mma_mixed_input(WarpAcc<float>& acc, const Weights& weights, const typename Weights::Stage& stage,
                                     const Tokens& tokens, int stage_start, int offset) {
  constexpr bool ROUNDS = Format::HAS_ZEROS && sizeof(In) == 2 && ROW_TILES * TOKEN_TILES > 16;
  constexpr int PROMOTION_K = ROUNDS ? 0 : Format::template PROMOTION_K<In>;
  WarpAcc<MmaAccumulator> partial = {};
  Fragment<In> b[TOKEN_TILES];
  Codes codes[ROW_TILES];
  GroupScales<Format> groups[ROW_TILES];
#pragma unroll
  for (int k = 0; k < WARP_K; k += 16) {
#pragma unroll
    for (int j = 0; j < TOKEN_TILES; ++j)
      if (k % (sizeof(In) == 1 ? 64 : 32) == 0) b[j] = tokens.from_column(offset).b_fragments(8 * j, k);
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) {
      if (k % 64 == 0) codes[i] = weights.codes(stage, row_tile(i), offset + k);
      if (k % K_PER_SCALE == 0) groups[i] = weights.group(stage, row_tile(i), stage_start, offset + k);
      const int step = k / 16 % 4;
      if constexpr (PROMOTION_K > 0) {
        const Fragment<In> a = Format::template decode<In>(codes[i], step, groups[i]);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) {
          mma_step(partial[i][j], a, b[j], step);
          if ((k + 16) % PROMOTION_K == 0) promote<In>(acc[i][j], partial[i][j], groups[i], step);
        }
      } else {
        const Fragment<In> a = Format::template dequantize<In>(codes[i], step, groups[i]);
#pragma unroll
        for (int j = 0; j < TOKEN_TILES; ++j) mma_step(acc[i][j], a, b[j], step);
      }
    }
  }
}
