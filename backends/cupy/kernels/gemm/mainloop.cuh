// The mainloop of multistage.cuh: K streams through a cp.async pipeline of STAGES stages in shared memory.
//
// The operands are swapped: weights are the mma's 16-row operand and tokens its 8-row one, so a small batch wastes
// little. Within a stage, warps divide both the outputs and K (sliced-K):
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

template <class T> using WarpAcc = T[ROW_TILES][TOKEN_TILES][4];

// These give this warp's coordinates in the diagram: its i-th tile of 16 rows, and its slice of a stage's K.
__device__ inline int row_tile(int i) { return warp_id() % ROW_WARPS * ROW_TILES + i; }
__device__ inline int k_slice() { return warp_id() / ROW_WARPS; }

// Returns the token that `acc[i][j][e]` belongs to.
__device__ inline int token_of(int j, int e) { return 8 * j + 2 * lane_in_quad() + e % 2; }

// The same shared memory holds first the stages, and then the warps' accumulators for the reduction across K_WARPS.
// `Operands` supplies what depends on the formats: the types Stage and Acc, `load` and `multiply`.
template <class Operands> union Mainloop {
  // The prologue starts loading all stages but one.
  __device__ void prologue(const Operands& operands, int first_k, int last_k) {
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) load_stage(operands, step, first_k + step * STAGE_K, last_k);
  }

  __device__ void run(const Operands& operands, int first_k, int last_k) {
    WarpAcc<typename Operands::Acc> acc = {};
#pragma unroll 1
    for (int k = first_k, read_stage = 0, write_stage = STAGES - 1; k < last_k; k += STAGE_K) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // The stage to read is now complete, and every warp has left the one that is written next.
      load_stage(operands, write_stage, k + (STAGES - 1) * STAGE_K, last_k);
      const int offset = k_slice() * WARP_K;
      if (k + offset < last_k) operands.multiply(acc, stages[read_stage], k, offset);
      write_stage = read_stage;
      read_stage = read_stage == STAGES - 1 ? 0 : read_stage + 1;
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
      for (int j = 0; j < TOKEN_TILES; ++j)
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int token = token_of(j, e), row = 16 * row_tile(i) + quad_id() + e / 2 * 8;
          if (token < TOKENS) partials[k_slice()][token][row] = acc[i][j][e];
        }
    __syncthreads();
  }

  // Reduces one result across the warps that divided K. It is valid after `run`.
  __device__ float reduce(int token, int output) const {
    float sum = 0;
#pragma unroll
    for (int slice = 0; slice < K_WARPS; ++slice) sum += partials[slice][token][output];
    return sum;
  }

 private:
  __device__ void load_stage(const Operands& operands, int stage, int k, int last_k) {
    if (k < last_k) operands.load(stages[stage], k);
    cp_async_commit();
  }

  typename Operands::Stage stages[STAGES];
  float partials[K_WARPS][TOKENS][OUTPUTS + 4];
};
