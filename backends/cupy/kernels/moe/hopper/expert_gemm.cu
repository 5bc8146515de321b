// The persistent, warp-specialized expert GEMM for Hopper, for many tokens an expert.
//
// The weights are wgmma's 64-row operand (SWAP_AB), so a tile's width may follow its tokens, in steps of 16.
// A producer warpgroup gathers the tokens with cp.async, as TMA cannot gather rows, and one of its threads loads the
// weights with TMA. A consumer warpgroup multiplies each 128 outputs.
#include "gemm/hopper/epilogue.cuh"
#include "moe/hopper/expert_mainloops.cuh"

using Weights = WEIGHTS;
static_assert(UP_SHIFT == 0, "a thread must hold a gate's sum and the matching up row's");

// The producer holds the addresses of its tokens, and so keeps more registers than one that only uses TMA.
constexpr int CONSUMERS = CONSUMER_WARPS / 4;
constexpr int PRODUCER_REGISTERS = BLOCKS_PER_SM > 1 ? 48 : CONSUMERS > 2 ? 56 : 88;

struct Arguments {
  ExpertGemm gemm;
  Weights::Views weights;
};

// The launcher computes its size.
struct SharedStorage {
  Weights::Stage stages[STAGES];
  Epilogue::StagingBuffers staging[CONSUMER_WARPS];
  EpilogueInputs inputs[2];
  Pipeline<STAGES> pipeline;
  Pipeline<2> epilogue_pipeline;
};

__device__ inline u32 tile_count(const ExpertGemm& gemm) { return *gemm.pairs.tile_count * gemm.column_tiles(); }

__device__ void produce_tiles(SharedStorage& shared, WeightMaps maps, const ExpertGemm& gemm) {
  PipelineState state;
  Pipeline<2>::State epilogue_state;
  for (u32 index = blockIdx.x, count = tile_count(gemm); index < count; index += gridDim.x, epilogue_state.advance()) {
    const ExpertTile tile = ExpertTile::at(gemm, index);
    const TokenLoader tokens(gemm.tokens, tile.rows, gemm.k, [&](int i) { return gemm.source(tile.first_row + i); });
    const Weights::Producer weights(gemm, tile);
#pragma unroll 1
    for (int k = 0; k < int(gemm.k); k += STAGE_K, state.advance()) {
      shared.pipeline.producer_acquire(state);
      Weights::Stage& stage = shared.stages[state.index];
      Mbarrier& full = shared.pipeline.full[state.index];
      if (warp_id() == 0 && elect_one_sync()) weights.load_weights(stage, maps, full, k);
#pragma unroll
      for (int box = 0; box < DEPTH; ++box) tokens.load(stage.tokens[box], k + BOX_K * box);
      weights.load_scales(stage, k);
      full.cp_async_arrive();
    }
    // These loads wait for memory, which costs least now that the pipeline is full.
    shared.epilogue_pipeline.producer_acquire(epilogue_state);
    shared.inputs[epilogue_state.index].load<PRODUCER_THREADS>(gemm, tile, Weights::OUTPUT_FACTOR);
    shared.epilogue_pipeline.full[epilogue_state.index].arrive();
  }
  cp_async_commit();
  cp_async_wait<0>();
}

struct TileConsumer {
  SharedStorage& shared;
  Epilogue epilogue;
  int warp, k;
  PipelineState state;
  Pipeline<2>::State epilogue_state;

  // A wgmma's width is fixed in its instruction, so each has its own code, and the narrowest that covers the rows runs.
  template <int N = 16> __device__ __forceinline__ void compute_tile(const Weights::Consumer& consumer, int rows) {
    if (N == TOKENS || rows <= N) {
      Accumulators<N> acc = {};
      consumer.mainloop<N>(acc, shared.stages, shared.pipeline, state, k);
      store_tile<N>(consumer, acc);
    } else if constexpr (N < TOKENS) {
      compute_tile<N + 16>(consumer, rows);
    }
  }

  template <int N>
  __device__ __forceinline__ void store_tile(const Weights::Consumer& consumer, const Accumulators<N>& acc) {
    shared.epilogue_pipeline.consumer_wait(epilogue_state);
    const EpilogueInputs& inputs = shared.inputs[epilogue_state.index];
#pragma unroll
    for (int first_half = 0; first_half < RESULT_COLUMNS / HALF; ++first_half) {
      const int first_column = first_half * HALF + 16 * warp;
      auto value = [&](int token, int lower, int odd) {
        auto sum_of = [&](int half) {
          return acc[first_half + half][token / 2 + 2 * lower + odd] * consumer.factor(first_half + half, lower);
        };
        return inputs.result(token + 2 * lane_in_quad() + odd, first_column + 8 * lower + quad_id(), sum_of);
      };
      auto values = [&](int token, int lower) { return pack<Out>(value(token, lower, 0), value(token, lower, 1)); };
      epilogue.store<N>(values, inputs.tile.first_row, inputs.tile.rows, inputs.tile.first_column + first_column);
    }
    shared.epilogue_pipeline.empty[epilogue_state.index].arrive();
    epilogue_state.advance();
  }
};

// This is long enough for the compiler to make it a call, across which ptxas would serialize the wgmmas.
__device__ __forceinline__ void consume_tiles(SharedStorage& shared, const TensorMap& out, const Arguments& args,
                                              int warp) {
  const ExpertGemm& gemm = args.gemm;
  const OutRows out_rows{gemm.out, {gemm.result_width()}};
  TileConsumer tiles{shared, {shared.staging[warp], out, out_rows, gemm.result_width()}, warp, int(gemm.k)};
  ExpertTile next = ExpertTile::at(gemm, blockIdx.x);
  for (u32 index = blockIdx.x, count = tile_count(gemm); index < count; index += gridDim.x) {
    const Weights::Consumer consumer(gemm, args.weights, next, warp);
    const int rows = __shfl_sync(FULL_MASK, next.rows, 0);  // The shuffle tells the compiler that it is uniform.
    next = ExpertTile::at(gemm, minimum(index + gridDim.x, count - 1));  // The mainloop hides this load.
    tiles.compute_tile(consumer, rows);
  }
}

extern "C" __global__ void __launch_bounds__(PRODUCER_THREADS + 32 * CONSUMER_WARPS, BLOCKS_PER_SM)
    expert_gemm(const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap scales,
                const __grid_constant__ TensorMap zeros, const __grid_constant__ TensorMap out,
                const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const int warp = uniform_warp_id(), consumer = warp - PRODUCER_THREADS / 32;
  if (warp == 0) {
    if (elect_one_sync()) prefetch_descriptors(codes, scales, zeros, out);
    shared.pipeline.init(PRODUCER_THREADS + 1, CONSUMER_WARPS);
    shared.epilogue_pipeline.init(PRODUCER_THREADS, 32 * CONSUMER_WARPS);
  }
  fence_barrier_init_and_sync();
  pdl_wait();
  if (consumer < 0) {
    warpgroup_reg_dealloc<CONSUMERS, PRODUCER_REGISTERS>();
    produce_tiles(shared, {codes, scales, zeros}, args.gemm);
  } else {
    warpgroup_reg_alloc<CONSUMERS, PRODUCER_REGISTERS, BLOCKS_PER_SM>();
    consume_tiles(shared, out, args, consumer);
  }
}
