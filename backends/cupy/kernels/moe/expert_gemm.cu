// The multistage expert GEMM, for a few tokens an expert, on any GPU from sm_80 on. A block computes one `ExpertTile`
// with the mainloop of the dense GEMMs.
#include "moe/expert_weights.cuh"

using Weights = WEIGHTS;

struct Arguments {
  ExpertGemm gemm;
  Weights::Views weights;
};

struct ExpertOperands {
  using Acc = float;
  struct Stage {
    Weights::Stage weights;
    TokenLoader::SmemTile tokens;
  };

  Weights weights;
  TokenLoader tokens;

  __device__ void load(Stage& stage, int k) const { weights.load(stage.weights, k), tokens.load(stage.tokens, k); }

  __device__ void multiply(WarpAcc<float>& acc, const Stage& stage, int stage_start, int offset) const {
    weights.multiply(acc, stage.weights, stage.tokens, stage_start, offset);
  }
};

// The launcher computes its size.
struct SharedStorage {
  Mainloop<ExpertOperands> mainloop;
  EpilogueInputs inputs;
};

// With unsorted pairs the weights are few. So the second GEMM prefetches all of its own into L2 while the first still
// runs, and memory stays busy from one to the other. With more weights, that only slows the first.
__device__ void prefetch_weights(const Arguments& args, const ExpertTile& tile) {
  const Weights weights(args.gemm, args.weights, tile);
  for (int k = 0; k < minimum<int>(args.gemm.k, 4096); k += STAGE_K) weights.prefetch(k);
}

extern "C" __global__ void __launch_bounds__(THREADS) expert_gemm(const __grid_constant__ Arguments args) {
  const ExpertGemm& gemm = args.gemm;
  SharedStorage& shared = shared_storage<SharedStorage>();
  if constexpr (!PREFETCHES) pdl_wait();
  const ExpertTile tile = ExpertTile::at<PREFETCHES>(gemm, blockIdx.x);
  if constexpr (PREFETCHES) {
    if (tile.rows > 0) prefetch_weights(args, tile);
    pdl_wait();
  }
  if (tile.rows == 0) return;

  auto source_of = [&](int token) { return gemm.source(tile.first_row + token); };
  const ExpertOperands operands{{gemm, args.weights, tile}, {gemm.tokens, tile.rows, int(gemm.k), source_of}};
  shared.mainloop.prologue(operands, 0, gemm.k);
  shared.inputs.load<THREADS>(gemm, tile, Weights::OUTPUT_FACTOR);
  shared.mainloop.run(operands, 0, gemm.k);

  for (u32 i = threadIdx.x; i < tile.rows * RESULT_COLUMNS; i += THREADS) {
    const int token = i / RESULT_COLUMNS, column = i % RESULT_COLUMNS;
    auto sum_of = [&](int half) { return shared.mainloop.reduce(token, column + half * UP_OFFSET); };
    if (tile.first_column + column < gemm.result_width())
      gemm.out[i64(tile.first_row + token) * gemm.result_width() + tile.first_column + column] =
          from_float<Out>(shared.inputs.result(token, column, sum_of));
  }
}
