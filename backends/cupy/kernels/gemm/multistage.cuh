// The multistage GEMM for small batches: out[tokens, outputs] = tokens[tokens, K] * weights[outputs, K]^T.
//
// A block computes a tile of TOKENS x OUTPUTS. On Hopper the CLUSTER blocks of a cluster may split K. They then
// exchange partial sums through distributed shared memory, and each runs the epilogue for its part of the outputs. The
// split-K reduction has a fixed order, and needs no atomics and no workspace in global memory.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/mainloop.cuh"

constexpr int EPILOGUE_OUTPUTS = OUTPUTS / CLUSTER;
static_assert(THREADS >= EPILOGUE_OUTPUTS, "each thread runs the epilogue for one output");

struct GemmParams {
  Out* out;
  View<const Bias, 1> bias;
  i64 m, n, k;  // The launcher keeps K small enough for int.
};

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
  DsmemBuffer<float[CLUSTER > 1 ? TOKENS : 1][CLUSTER > 1 ? EPILOGUE_OUTPUTS : 4]> split_k;

  // Sends each of this block's partial sums to the block that runs its epilogue, and waits for the other blocks'.
  __device__ void exchange_partials() {
#pragma unroll
    for (int i = 4 * threadIdx.x; i < TOKENS * OUTPUTS; i += 4 * THREADS) {
      const int token = i / OUTPUTS, column = i % OUTPUTS;
      auto sum = [&](int next) { return mainloop.reduce(token, column + next); };
      const float4& to = reinterpret_cast<float4&>(split_k.own_slot()[token][column % EPILOGUE_OUTPUTS]);
      split_k.send(column / EPILOGUE_OUTPUTS, to, float4{sum(0), sum(1), sum(2), sum(3)});
    }
    split_k.wait(threadIdx.x == 0);
  }

  // Returns the sum over all of K. `column` counts from the first output of this block's epilogue.
  __device__ float reduce(int token, int column) const {
    float sum = CLUSTER == 1 ? mainloop.reduce(token, column) : split_k.from[0][token][column];
#pragma unroll
    for (int rank = 1; rank < CLUSTER; ++rank) sum += split_k.from[rank][token][column];
    return sum;
  }
};

// Beyond what the mainloop needs, `Operands` supplies `prefetch`, `token_scale` and `output_scale`. `prologue(start)`
// must call `start()`, which starts loading the first stages. It may do its own work before that and while they load.
template <class Operands, class Prologue>
__device__ void gemm(const Operands& operands, const BlockTile& tile, const GemmParams& params, Prologue prologue) {
  auto& storage = shared_storage<GemmStorage<Operands>>();
  operands.prefetch(tile.first_k);
  if constexpr (CLUSTER > 1) {
    if (threadIdx.x == 0) storage.split_k.init();
    fence_barrier_init_and_sync();
  }
  pdl_wait();

  const int local_column = threadIdx.x % EPILOGUE_OUTPUTS;
  const int column = block_rank_in_cluster() * EPILOGUE_OUTPUTS + local_column;
  const i64 output = minimum(tile.first_output + column, params.n - 1);
  float output_scale;
  Bias bias;
  prologue([&] {
    // The scale and the bias are loaded first. In the epilogue each would cost a round trip to memory, and after the
    // weights they would queue behind them.
    output_scale = operands.output_scale(output);
    bias = params.bias.data ? params.bias.at(output) : Bias{};
    storage.mainloop.prologue(operands, tile.first_k, tile.last_k);
  });
  storage.mainloop.run(operands, tile.first_k, tile.last_k);
  if constexpr (CLUSTER > 1) storage.exchange_partials();

  // Epilogue: each thread scales, biases and stores one output of several tokens.
  constexpr int TOKENS_PER_PASS = THREADS / EPILOGUE_OUTPUTS;
  if (column >= tile.outputs || threadIdx.x >= TOKENS_PER_PASS * EPILOGUE_OUTPUTS) return;
#pragma unroll
  for (int pass = 0; pass < ceil_div(TOKENS, TOKENS_PER_PASS); ++pass) {
    const int token = pass * TOKENS_PER_PASS + threadIdx.x / EPILOGUE_OUTPUTS;
    if (token >= tile.tokens) break;
    const float y = storage.reduce(token, local_column) * operands.token_scale(tile.first_token + token) * output_scale;
    params.out[(tile.first_token + token) * params.n + output] = from_float<Out>(y + to_float(bias));
  }
}
