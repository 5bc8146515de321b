// The frame of the products for small batches: out[tokens, outputs] = tokens[tokens, K] * weights[outputs, K]^T.
//
// A block takes OUTPUTS outputs of TOKENS tokens. On Hopper, the CLUSTER blocks of a cluster may take a slice of K
// each, and then each finishes a share of the outputs. Sums are added in a fixed order, with no atomics and no scratch.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/mainloop.cuh"

constexpr int OWNED = OUTPUTS / CLUSTER;
static_assert(THREADS >= OWNED, "each thread finishes one output");

struct Result {
  Out* out;
  View<const Bias, 1> bias;
  i64 m, n, k;  // The launcher keeps K small enough for int.
};

// This block's share. Neighbouring blocks have the same weights, and so find them in L2.
struct Share {
  i64 first_token, first_output;
  int tokens, outputs, first_k, last_k;

  __device__ explicit Share(const Result& result, u32 spare_token_blocks = 0) {
    const u32 token_blocks = ceil_div<i64>(result.m, TOKENS) + spare_token_blocks, block = blockIdx.x / CLUSTER;
    first_token = i64(block % token_blocks) * TOKENS;
    first_output = i64(block / token_blocks) * OUTPUTS;
    tokens = smaller<i64>(result.m - first_token, TOKENS);
    outputs = smaller<i64>(result.n - first_output, OUTPUTS);
    const int slice = ceil_div<u32>(result.k, CLUSTER * WARP_K) * WARP_K;
    first_k = place_in_cluster() * slice;
    last_k = CLUSTER == 1 ? result.k : smaller<int>(first_k + slice, result.k);
  }
};

// At the start of the block's shared memory. `Tiling.workspace_bytes` counts it.
template <class Operands> struct Workspace {
  Pipeline<Operands> pipeline;
  Mailbox<float[CLUSTER > 1 ? TOKENS : 1][CLUSTER > 1 ? OWNED : 4]> slices;

  __device__ void exchange_sums() {
#pragma unroll
    for (int i = 4 * threadIdx.x; i < TOKENS * OUTPUTS; i += 4 * THREADS) {
      const int token = i / OUTPUTS, column = i % OUTPUTS;
      auto sum = [&](int next) { return pipeline.sum(token, column + next); };
      const float4& to = reinterpret_cast<float4&>(slices.mine()[token][column % OWNED]);
      slices.send(column / OWNED, to, float4{sum(0), sum(1), sum(2), sum(3)});
    }
    slices.wait(threadIdx.x == 0);
  }

  __device__ float total(int token, int owned) const {
    float sum = CLUSTER == 1 ? pipeline.sum(token, owned) : slices.from[0][token][owned];
#pragma unroll
    for (int block = 1; block < CLUSTER; ++block) sum += slices.from[block][token][owned];
    return sum;
  }
};

// Here `Operands` also supplies prefetch and the two scales. `prologue(start)` calls `start()`, which asks for the
// first stages, and may do its own work before that and while they are on their way.
template <class Operands, class Prologue>
__device__ void product(const Operands& operands, const Share& share, const Result& result, Prologue prologue) {
  auto& workspace = shared_as<Workspace<Operands>>();
  operands.prefetch(share.first_k);
  if constexpr (CLUSTER > 1) {
    if (threadIdx.x == 0) workspace.slices.open();
    share_barriers();
  }
  wait_for_previous_kernel();

  const int owned = threadIdx.x % OWNED, column = place_in_cluster() * OWNED + owned;
  const i64 output = smaller(share.first_output + column, result.n - 1);
  float output_scale;
  Bias bias;
  prologue([&] {
    // Loaded now, as at the end each would cost a trip to memory, and behind the weights they would wait for them.
    output_scale = operands.output_scale(output);
    bias = result.bias.data ? result.bias.at(output) : Bias{};
    workspace.pipeline.start(operands, share.first_k, share.last_k);
  });
  workspace.pipeline.run(operands, share.first_k, share.last_k);
  if constexpr (CLUSTER > 1) workspace.exchange_sums();

  if (column >= share.outputs || threadIdx.x >= THREADS / OWNED * OWNED) return;
#pragma unroll
  for (int pass = 0; pass < ceil_div(TOKENS, THREADS / OWNED); ++pass) {
    const int token = pass * (THREADS / OWNED) + threadIdx.x / OWNED;
    if (token >= share.tokens) break;
    const float sum = workspace.total(token, owned) * operands.token_scale(share.first_token + token) * output_scale;
    result.out[(share.first_token + token) * result.n + output] = from_float<Out>(sum + to_float(bias));
  }
}
