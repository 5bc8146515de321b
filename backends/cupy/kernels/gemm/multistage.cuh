// The multistage GEMM for small batches: out[tokens, outputs] = tokens[tokens, K] * weights[outputs, K]^T. A block
// takes a tile of TOKENS x OUTPUTS through mainloop.cuh and epilogue.cuh.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"

// This is the block's tile and its range of K. Adjacent blocks read the same weights, and so find them in L2.
struct BlockTile {
  i64 first_token, first_output;
  int tokens, outputs, first_k, last_k;

  __device__ explicit BlockTile(const GemmParams& params, u32 extra_token_blocks = 0) {
    const u32 token_blocks = ceil_div<i64>(params.m, TOKENS) + extra_token_blocks, block = blockIdx.x / CLUSTER;
    first_token = i64(block % token_blocks) * TOKENS;
    first_output = i64(block / token_blocks) * OUTPUTS;
    tokens = minimum<i64>(params.m - first_token, TOKENS);
    outputs = minimum<i64>(params.n - first_output, OUTPUTS);
    const int split_size = ceil_div<u32>(params.k, CLUSTER * WARP_K) * WARP_K;
    first_k = block_rank_in_cluster() * split_size;
    last_k = CLUSTER == 1 ? params.k : minimum<int>(first_k + split_size, params.k);
  }
};

// This must come first in the block's shared memory. The launcher's `Tiling` computes its size.
template <class Operands> struct GemmStorage {
  Mainloop<Operands> mainloop;
  SplitKSums split_k;
};

// Beyond what the mainloop needs, `Operands` supplies `prefetch`, `token_scale` and `output_scale`. `prologue(start)`
// must call `start()`, which starts loading the first stages. It may do its own work before that and while they load.
template <class Operands, class Prologue>
__device__ void gemm(const Operands& operands, const BlockTile& tile, const GemmParams& params, Prologue prologue) {
  auto& storage = shared_storage<GemmStorage<Operands>>();
  operands.prefetch(tile.first_k);
  if constexpr (CLUSTER > 1) {
    if (threadIdx.x == 0) storage.split_k.buffer.init();
    fence_barrier_init_and_sync();
  }
  pdl_wait();

  Epilogue<1> epilogue(params, tile.first_output);
  prologue([&] {
    epilogue.load_inputs(operands);  // After the weights, these loads would queue behind them.
    storage.mainloop.prologue(operands, tile.first_k, tile.last_k);
  });
  storage.mainloop.run(operands, tile.first_k, tile.last_k);
  epilogue.store(storage.mainloop.sums, storage.split_k, tile, [&](i64 token) { return operands.token_scale(token); });
}
