// The multistage expert GEMM, for a few tokens an expert, on any GPU from sm_80 on. A block computes one `ExpertTile`
// with the mainloop of the dense GEMMs.
//
// If it SUMS, a cluster has the same outputs of one token's TOP_K unsorted pairs. Its first block adds their results
// through distributed shared memory, and writes the layer's output, which saves the launch of sum_pairs.cu.
#include "common/dsmem_buffer.cuh"
#include "gemm/mainloop.cuh"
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
  DsmemBuffer<float[SUMS ? OUTPUTS : 4]> terms;
};

// Returns this block's number among the tiles, which a cluster's blocks take one pair apart.
__device__ inline u32 tile_index(const ExpertGemm& gemm) {
  const u32 cluster = blockIdx.x / CLUSTER, columns = gemm.column_tiles();
  return SUMS ? (cluster / columns * CLUSTER + block_rank_in_cluster()) * columns + cluster % columns : blockIdx.x;
}

__device__ void multiply(SharedStorage& shared, const Arguments& args, const ExpertTile& tile) {
  const ExpertGemm& gemm = args.gemm;
  auto source_of = [&](int token) { return gemm.source(tile.first_row + token); };
  const ExpertOperands operands{{gemm, args.weights, tile}, {gemm.tokens, tile.rows, int(gemm.k), source_of}};
  shared.mainloop.prologue(operands, 0, gemm.k);
  shared.inputs.load<THREADS>(gemm, tile, Weights::OUTPUT_FACTOR);
  shared.mainloop.run(operands, 0, gemm.k);
}

__device__ float result(const SharedStorage& shared, int token, int column) {
  auto sum_of = [&](int half) { return shared.mainloop.sums.reduce(token, column + half * UP_OFFSET); };
  return shared.inputs.result(token, column, sum_of);
}

__device__ void store(const ExpertGemm& gemm, const ExpertTile& tile, i64 row, int column, float value) {
  if (tile.first_column + column < gemm.result_width())
    gemm.out[row * gemm.result_width() + tile.first_column + column] = from_float<Out>(value);
}

// A skipped pair has no rows, and sends zeros.
__device__ void store_sum(SharedStorage& shared, const ExpertGemm& gemm, const ExpertTile& tile) {
  static_assert(!SUMS || (CLUSTER == TOP_K && TOKENS == 1 && OUTPUTS <= THREADS));
  const int column = threadIdx.x;
  if (column >= OUTPUTS) return;
  shared.terms.send(0, shared.terms.own_slot()[column], tile.rows ? result(shared, 0, column) : 0.f);
  if (block_rank_in_cluster() > 0) return;
  shared.terms.wait(column == 0);
  float sum = 0;
#pragma unroll
  for (int place = 0; place < CLUSTER; ++place) sum += shared.terms.from[place][column];
  store(gemm, tile, tile.first_row / TOP_K, column, sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) expert_gemm(const __grid_constant__ Arguments args) {
  const ExpertGemm& gemm = args.gemm;
  SharedStorage& shared = shared_storage<SharedStorage>();
  if constexpr (!EARLY_ROUTING) pdl_wait();
  const ExpertTile tile = ExpertTile::at<EARLY_ROUTING>(gemm, tile_index(gemm));
  if constexpr (SUMS) {
    if (threadIdx.x == 0) shared.terms.init();
    fence_barrier_init_and_sync();
  }
  if constexpr (EARLY_ROUTING) pdl_wait();
  if (tile.rows > 0) multiply(shared, args, tile);

  if constexpr (SUMS)
    store_sum(shared, gemm, tile);
  else
    for (u32 i = threadIdx.x; i < tile.rows * RESULT_COLUMNS; i += THREADS) {
      const int token = i / RESULT_COLUMNS, column = i % RESULT_COLUMNS;
      store(gemm, tile, tile.first_row + token, column, result(shared, token, column));
    }
}
