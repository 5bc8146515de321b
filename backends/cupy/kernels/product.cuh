// The frame of both matrix products: out[tokens, outputs] = tokens[tokens, K] * weights[outputs, K]^T.
//
// Weights are the tensor cores' 16-row operand and tokens the 8-row one, so a small batch wastes little. A block takes
// OUTPUTS outputs of TOKENS tokens over all of K, which streams through a ring of STAGES stages in shared memory.
// Within a stage, warps divide the outputs and K:
//
//                    <-- WARP_K -->
//   ROW_TILES x 16   |   warp 0   |   warp 2   |  ...  K_WARPS across,
//                    |   warp 1   |   warp 3   |       ROW_WARPS down
//
// The warps' sums are then added in a fixed order, so there are no atomics and no scratch memory.
#pragma once
#include "feed.cuh"

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS;
constexpr int OUTPUTS = 16 * ROW_TILES * ROW_WARPS;
constexpr int STAGE_K = WARP_K * K_WARPS;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
static_assert(THREADS >= OUTPUTS, "each thread finishes one output");

template <class T> using WarpSums = T[ROW_TILES][TOKEN_TILES][4];

struct Result {
  Out* out;
  View<const Bias, 1> bias;
  i64 m, n, k;  // The launcher keeps K small enough for int.
};

// This block's and this warp's share. Neighbouring blocks have the same weights, and so find them in L2.
struct Share {
  i64 first_token, first_output;
  int tokens, outputs;

  __device__ explicit Share(const Result& result, u32 spare_token_blocks = 0) {
    const u32 token_blocks = ceil_div<i64>(result.m, TOKENS) + spare_token_blocks;
    first_token = i64(blockIdx.x % token_blocks) * TOKENS;
    first_output = i64(blockIdx.x / token_blocks) * OUTPUTS;
    tokens = smaller<i64>(result.m - first_token, TOKENS);
    outputs = smaller<i64>(result.n - first_output, OUTPUTS);
  }

  __device__ static int row_tile(int i) { return warp() % ROW_WARPS * ROW_TILES + i; }
  __device__ static int k_part() { return warp() / ROW_WARPS; }
};

// A block's shared memory: first the ring, then its warps' sums. `Operands` supplies the formats: a Stage, a Sum type,
// fill and multiply.
template <class Operands> union Pipeline {
  __device__ void start(const Operands& operands, int k) {
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) start_copying(operands, step, step, k);
  }

  __device__ void run(const Operands& operands, int k) {
    WarpSums<typename Operands::Sum> sums = {};
#pragma unroll 1
    for (int step = 0, stage = 0, last = STAGES - 1; step * STAGE_K < k; ++step) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // This step's stage is whole, and everyone has left the last one, which is filled next.
      start_copying(operands, step + STAGES - 1, last, k);
      const int stage_start = step * STAGE_K, offset = Share::k_part() * WARP_K;
      if (stage_start + offset < k) operands.multiply(sums, ring[stage], stage_start, offset);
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
          const int token = 8 * j + 2 * member() + e % 2, row = 16 * Share::row_tile(i) + quad() + e / 2 * 8;
          if (token < TOKENS) warp_sums[Share::k_part()][token][row] = sums[i][j][e];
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
  __device__ void start_copying(const Operands& operands, int step, int stage, int k) {
    if (step * STAGE_K < k) operands.fill(ring[stage], step * STAGE_K);
    commit_copies();
  }

  typename Operands::Stage ring[STAGES];
  float warp_sums[K_WARPS][TOKENS][OUTPUTS + 4];
};

// Here `Operands` also supplies prefetch and the two scales.
template <class Operands> __device__ void product(const Operands& operands, const Share& share, const Result& result) {
  auto& pipeline = shared_as<Pipeline<Operands>>();
  operands.prefetch();
  wait_for_previous_kernel();
  pipeline.start(operands, result.k);

  // Loaded now, as at the end each would cost a trip to memory with nothing to hide it.
  const int column = threadIdx.x % OUTPUTS;
  const i64 output = smaller(share.first_output + column, result.n - 1);
  const float output_scale = operands.output_scale(output);
  const Bias bias = result.bias.data ? result.bias.at(output) : Bias{};

  pipeline.run(operands, result.k);

  if (column >= share.outputs || threadIdx.x >= THREADS / OUTPUTS * OUTPUTS) return;
#pragma unroll
  for (int pass = 0; pass < ceil_div(TOKENS, THREADS / OUTPUTS); ++pass) {
    const int token = pass * (THREADS / OUTPUTS) + threadIdx.x / OUTPUTS;
    if (token >= share.tokens) break;
    const float sum = pipeline.sum(token, column) * operands.token_scale(share.first_token + token) * output_scale;
    result.out[(share.first_token + token) * result.n + output] = from_float<Out>(sum + to_float(bias));
  }
}
