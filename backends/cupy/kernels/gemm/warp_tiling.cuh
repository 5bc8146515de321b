// How the warps of a small-batch GEMM divide a pipeline stage, and add up their results.
//
// The operands are swapped: weights are the mma's 16-row operand and tokens its 8-row one, so a small batch wastes
// little. Within a stage, warps divide both the outputs and K (sliced-K):
//
//                    <-- WARP_K -->
//   ROW_TILES x 16   |   warp 0   |   warp 2   |  ...  K_WARPS across,
//                    |   warp 1   |   warp 3   |       ROW_WARPS down
#pragma once
#include "common/warp.cuh"

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS;
constexpr int OUTPUTS = 16 * ROW_TILES * ROW_WARPS;
constexpr int STAGE_K = WARP_K * K_WARPS;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);

template <class T> using WarpAcc = T[ROW_TILES][TOKEN_TILES][4];

// These give this warp's coordinates in the diagram: its i-th tile of 16 rows, and its slice of a stage's K.
__device__ inline int row_tile(int i) { return warp_id() % ROW_WARPS * ROW_TILES + i; }
__device__ inline int k_slice() { return K_WARPS == 1 ? 0 : warp_id() / ROW_WARPS; }

// Returns the token that `acc[i][j][e]` belongs to.
__device__ inline int token_of(int j, int e) { return 8 * j + 2 * lane_in_quad() + e % 2; }

// These are the warps' accumulators in shared memory. The padding puts a quad's tokens in different banks.
struct SlicedKSums {
  float partials[K_WARPS][TOKENS][OUTPUTS + 4];

  template <class T> __device__ void store(const WarpAcc<T>& acc) {
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int token = token_of(j, e), row = 16 * row_tile(i) + quad_id() + e / 2 * 8;
          if (token < TOKENS) partials[k_slice()][token][row] = acc[i][j][e];
        }
  }

  // Reduces one result across the warps that divided K.
  __device__ float reduce(int token, int output) const {
    float sum = partials[0][token][output];
#pragma unroll
    for (int slice = 1; slice < K_WARPS; ++slice) sum += partials[slice][token][output];
    return sum;
  }
};
