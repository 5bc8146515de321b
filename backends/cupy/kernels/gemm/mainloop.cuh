// The mainloop of multistage.cuh: K streams through a cp.async pipeline of STAGES stages in shared memory.
#pragma once
#include "gemm/tile_loader.cuh"
#include "gemm/warp_tiling.cuh"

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
    // A warp stalls while its copies queue for L2. In a compute-bound tile, the two warps of each scheduler therefore
    // take turns: one copies while the other multiplies.
    const bool loads_last = TOKENS >= 32 && THREADS >= 256 && STAGES >= 3 && warp_id() / 4 % 2;
#pragma unroll 1
    for (int k = first_k, read_stage = 0, write_stage = STAGES - 1; k < last_k; k += STAGE_K) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // The stage to read is now complete, and every warp has left the one that is written next.
      if (!loads_last) load_stage(operands, write_stage, k + (STAGES - 1) * STAGE_K, last_k);
      const int offset = k_slice() * WARP_K;
      if (k + offset < last_k) operands.multiply(acc, stages[read_stage], k, offset);
      if (loads_last) load_stage(operands, write_stage, k + (STAGES - 1) * STAGE_K, last_k);
      write_stage = read_stage;
      read_stage = read_stage == STAGES - 1 ? 0 : read_stage + 1;
    }

    __syncthreads();
    sums.store(acc);
    __syncthreads();
  }

  SlicedKSums sums;  // These are valid after `run`.

 private:
  __device__ void load_stage(const Operands& operands, int stage, int k, int last_k) {
    if (k < last_k) operands.load(stages[stage], k);
    cp_async_commit();
  }

  typename Operands::Stage stages[STAGES];
};
