// The split-K reduction and the epilogue of the small-batch GEMMs.
//
// On Hopper the CLUSTER blocks of a cluster may split K. They then exchange partial sums through distributed shared
// memory, and each runs the epilogue for its part of the outputs. The reduction has a fixed order, and needs no atomics
// and no workspace in global memory.
#pragma once
#include "common/dsmem_buffer.cuh"
#include "gemm/warp_tiling.cuh"
#include "moe/gating.cuh"
#include "ptx/convert.cuh"

constexpr int EPILOGUE_OUTPUTS = OUTPUTS / CLUSTER;

struct GemmParams {
  Out* out;
  View<const Bias, 1> bias;
  i64 m, n, k;  // The launcher keeps K small enough for int.
};

struct SplitKSums {
  DsmemBuffer<float[CLUSTER > 1 ? TOKENS : 1][CLUSTER > 1 ? EPILOGUE_OUTPUTS : 4]> buffer;

  // Sends each of this block's sums to the block that runs its epilogue, and waits for the other blocks'.
  __device__ void exchange(const SlicedKSums& own) {
#pragma unroll
    for (int i = 4 * threadIdx.x; i < TOKENS * OUTPUTS; i += 4 * THREADS) {
      const int token = i / OUTPUTS, column = i % OUTPUTS;
      auto sum = [&](int next) { return own.reduce(token, column + next); };
      const float4& to = reinterpret_cast<float4&>(buffer.own_slot()[token][column % EPILOGUE_OUTPUTS]);
      buffer.send(column / EPILOGUE_OUTPUTS, to, float4{sum(0), sum(1), sum(2), sum(3)});
    }
    buffer.wait(threadIdx.x == 0);
  }

  // Returns the sum over all of K. `column` counts from the first output of this block's epilogue.
  __device__ float reduce(const SlicedKSums& own, int token, int column) const {
    float sum = CLUSTER == 1 ? own.reduce(token, column) : buffer.from[0][token][column];
#pragma unroll
    for (int rank = 1; rank < CLUSTER; ++rank) sum += buffer.from[rank][token][column];
    return sum;
  }
};

// Each thread scales, biases and stores one output of several tokens. With 2 PARTS, the first half of the block's rows
// is a gate and the second half its counterpart of up, which is `params.n` rows further on in the weight.
template <int PARTS> class Epilogue {
  static constexpr int WIDTH = EPILOGUE_OUTPUTS / PARTS, TOKENS_PER_PASS = THREADS / WIDTH;
  static_assert(TOKENS_PER_PASS > 0 && (PARTS == 1 || CLUSTER == 1));

 public:
  __device__ Epilogue(const GemmParams& params, i64 first_output)
      : params(params), output(minimum(first_output + column(), params.n - 1)) {}

  // This comes before the mainloop, as each load would later cost a round trip to memory.
  template <class Operands> __device__ void load_inputs(const Operands& operands) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      scales[part] = operands.output_scale(output + part * params.n);
      biases[part] = params.bias.data ? params.bias.at(output + part * params.n) : Bias{};
    }
  }

  // The sums are read before the check of the token, so that the passes overlap instead of each waiting for its own.
  template <class Tile, class TokenScale>
  __device__ void store(const SlicedKSums& own, SplitKSums& split_k, const Tile& tile, TokenScale token_scale) const {
    if constexpr (CLUSTER > 1) split_k.exchange(own);
    const int first = threadIdx.x / WIDTH;
    if (column() >= tile.outputs || first >= TOKENS_PER_PASS) return;
    Out* out = params.out + (tile.first_token + first) * params.n + output;
#pragma unroll
    for (int pass = 0; pass < ceil_div(TOKENS, TOKENS_PER_PASS); ++pass, out += TOKENS_PER_PASS * params.n) {
      const int token = pass * TOKENS_PER_PASS + first, row = TOKENS % TOKENS_PER_PASS ? token % TOKENS : token;
      const float scale = token_scale(tile.first_token + minimum(token, tile.tokens - 1));
      const auto result = [&](int part) {
        const float sum = split_k.reduce(own, row, threadIdx.x % WIDTH + part * WIDTH);
        return from_float<Out>(sum * scale * scales[part] + to_float(biases[part]));
      };
      Out y = result(0);
      if constexpr (PARTS == 2) y = from_float<Out>(Silu::apply(to_float(y), to_float(result(1))));
      if (token < tile.tokens) *out = y;
    }
  }

 private:
  __device__ static int column() { return block_rank_in_cluster() * WIDTH + threadIdx.x % WIDTH; }

  const GemmParams& params;
  const i64 output;
  float scales[PARTS];
  Bias biases[PARTS];
};
