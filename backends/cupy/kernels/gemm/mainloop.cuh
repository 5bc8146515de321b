// How a block of product.cuh multiplies: K streams through a ring of STAGES stages in shared memory.
//
// Weights are the tensor cores' 16-row operand and tokens the 8-row one, so a small batch wastes little. Within a
// stage, warps divide the outputs and K:
//
//                    <-- WARP_K -->
//   ROW_TILES x 16   |   warp 0   |   warp 2   |  ...  K_WARPS across,
//                    |   warp 1   |   warp 3   |       ROW_WARPS down
#pragma once
#include "gemm/tile_loader.cuh"

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS;
constexpr int OUTPUTS = 16 * ROW_TILES * ROW_WARPS;
constexpr int STAGE_K = WARP_K * K_WARPS;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);

template <class T> using WarpSums = T[ROW_TILES][TOKEN_TILES][4];

// This warp's place.
__device__ inline int row_tile(int i) { return warp() % ROW_WARPS * ROW_TILES + i; }
__device__ inline int k_part() { return warp() / ROW_WARPS; }

// The token that `sums[i][j][e]` belongs to.
__device__ inline int token_of(int j, int e) { return 8 * j + 2 * member() + e % 2; }

// First the ring, then the warps' sums. `Operands` supplies the formats: a Stage, a Sum type, fill and multiply.
template <class Operands> union Pipeline {
  __device__ void start(const Operands& operands, int first_k, int last_k) {
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) start_copying(operands, step, first_k + step * STAGE_K, last_k);
  }

  __device__ void run(const Operands& operands, int first_k, int last_k) {
    WarpSums<typename Operands::Sum> sums = {};
#pragma unroll 1
    for (int k = first_k, stage = 0, last = STAGES - 1; k < last_k; k += STAGE_K) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // This step's stage is whole, and everyone has left the last one, which is filled next.
      start_copying(operands, last, k + (STAGES - 1) * STAGE_K, last_k);
      const int offset = k_part() * WARP_K;
      if (k + offset < last_k) operands.multiply(sums, ring[stage], k, offset);
      last = stage;
      stage = stage == STAGES - 1 ? 0 : stage + 1;
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int token = token_of(j, e), row = 16 * row_tile(i) + quad() + e / 2 * 8;
          if (token < TOKENS) warp_sums[k_part()][token][row] = sums[i][j][e];
        }
    __syncthreads();
  }

  __device__ float sum(int token, int output) const {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < K_WARPS; ++part) sum += warp_sums[part][token][output];
    return sum;
  }

 private:
  __device__ void start_copying(const Operands& operands, int stage, int k, int last_k) {
    if (k < last_k) operands.fill(ring[stage], k);
    commit_copies();
  }

  typename Operands::Stage ring[STAGES];
  float warp_sums[K_WARPS][TOKENS][OUTPUTS + 4];
};
