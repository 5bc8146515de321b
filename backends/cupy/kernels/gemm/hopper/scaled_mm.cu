// The persistent, warp-specialized int8 or fp8 GEMM for Hopper, built on TMA and wgmma. It is plain or GROUPED, with
// per-token and per-channel scales or with BLOCK_SCALES.
//
// A block stays on its SM, and computes one tile of TOKENS x OUTPUTS after another. Three producer warps each fill a
// pipeline for the consumers:
//
//   one loads the operands by TMA --------> STAGES stages ---.
//   one loads the block scales -----------> BlockScales -----+--> a consumer warpgroup for each 64 tokens --> Epilogue
//   one loads the tile's scales and bias -> EpilogueInputs --'
//
// The tiles of a cluster's blocks are adjacent along M. Each block loads a part of their common weights, and multicasts
// it to all of them.
#include "gemm/hopper/scaled_mm_consumer.cuh"
#include "gemm/hopper/tile_scheduler.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/pdl.cuh"

constexpr int CONSUMER_WARPS = 4 * ceil_div(TOKENS, 64), THREADS = 32 * (CONSUMER_WARPS + 4);
constexpr bool REALLOCATES_REGISTERS = CONSUMER_WARPS == 8 && OUTPUTS >= (PROMOTED ? 80 : 144);

struct TensorMaps {
  const TensorMap &tokens, &tail, &weights;
};

struct Arguments {
  View<const float, 2> token_scales;   // [block of K, token]
  View<const float, 3> output_scales;  // [group, block of K, output or block of N]
  View<const int, 1> zero_points;
  View<const float, 1> weight_sums;  // The zero points multiply these sums along K.
  View<const Bias, 1> bias;
  OutRows out;  // It is contiguous if GROUPED.
  ProblemShape shape;
};

__device__ void load_operands(SharedStorage& shared, TensorMaps maps, const ProblemShape& shape) {
  // The first weights are prefetched into L2. Prefetching more would slow the previous kernel, which is still running.
  if (TileScheduler first(shape); !GROUPED && first.advance()) {
    const int row = first.current().first_output;
    for (int k = 0; k < minimum<int>(shape.k, 512); k += 128)
      if (elect_one_sync()) WeightTile::prefetch(maps.weights, row, k);
  }
  pdl_wait();
  PipelineState state;
  for (TileScheduler scheduler(shape); scheduler.advance();) {
    const WorkTile work = scheduler.current();
    const int rows = GROUPED ? TOKENS : clamp(work.tokens, 0, TOKENS);
    for (int k = 0; k < int(shape.k); k += STAGE_K, state.advance()) {
      shared.pipeline.producer_acquire(state);
      if (!elect_one_sync()) continue;
      Stage& stage = shared.stages[state.index];
      Mbarrier& full = shared.pipeline.full[state.index];
      full.arrive_expect_tx(sizeof(stage.weights) + DEPTH * rows * 128);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        stage.weights[d].load(maps.weights, full, work.group, work.first_output, k + 128 * d);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (rows == TOKENS)
          stage.tokens[d].load(maps.tokens, full, 0, work.first_token, k + 128 * d);
        else if (rows)
          stage.tokens[d].load_tail(maps.tail, full, work.first_token, k + 128 * d);
    }
  }
  shared.pipeline.producer_tail(state);
}

// Adjacent lanes go along K, as the scales usually do in memory. If they went across tokens, each lane's copy would
// cost a cycle of shared memory that the tensor cores need.
__device__ void load_block_scales(SharedStorage& shared, const Arguments& args) {
  pdl_wait();
  constexpr int ROWS = 32 / SCALE_BLOCKS;
  const int blocks = ceil_div<int>(args.shape.k, 128);
  const int column = lane_id() % SCALE_BLOCKS, first = lane_id() / SCALE_BLOCKS;
  Pipeline<2>::State state;
  for (TileScheduler scheduler(args.shape); scheduler.advance();) {
    const WorkTile work = scheduler.current();
    for (int block = column; block - column < blocks; block += SCALE_BLOCKS, state.advance()) {
      shared.scales_pipeline.producer_acquire(state);
      BlockScales& to = shared.block_scales[state.index];
      const float* from = &args.token_scales.at(block, work.first_token + first);
#pragma unroll 4
      for (int i = first; i < minimum(work.tokens, TOKENS); i += ROWS, from += ROWS * args.token_scales.stride[1])
        cp_async<4>(&to.tokens[i][column], from, block < blocks);
      for (int i = first; i < OUTPUTS / OUTPUTS_PER_SCALE; i += ROWS) {
        const int output = work.first_output + i * OUTPUTS_PER_SCALE;
        cp_async<4>(&to.outputs[i][column], &args.output_scales.at(work.group, block, output / 128),
                    block < blocks && output < args.shape.n);
      }
      shared.scales_pipeline.full[state.index].cp_async_arrive();
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
}

__device__ void load_epilogue_inputs(SharedStorage& shared, const Arguments& args) {
  pdl_wait();
  EpilogueInputs& inputs = shared.epilogue_inputs;
  Pipeline<1>::State state;
  for (TileScheduler scheduler(args.shape); scheduler.advance(); state.advance()) {
    const WorkTile work = scheduler.current();
    shared.epilogue_pipeline.producer_acquire(state);
#pragma unroll 2
    for (int i = lane_id(); i < OUTPUTS; i += 32) {
      const int output = minimum<int>(work.first_output + i, args.shape.n - 1);
      inputs.outputs[i / 2].scale[i % 2] = BLOCK_SCALES ? 1 : args.output_scales.at(work.group, 0, output);
      inputs.outputs[i / 2].bias[i % 2] = args.bias.data ? to_float(args.bias.at(output)) : 0;
      if constexpr (ZERO_POINTS) inputs.weight_sums[i] = args.weight_sums.at(output);
    }
#pragma unroll 2
    for (int i = lane_id(); i < TOKENS; i += 32) {
      const int token = minimum<int>(work.first_token + i, args.shape.m - 1);
      inputs.token_scales[i] = BLOCK_SCALES ? 1 : args.token_scales.at(0, token);
      if constexpr (ZERO_POINTS) inputs.zero_points[i] = args.zero_points.at(token);
    }
    shared.epilogue_pipeline.full->arrive();
  }
}

// In a grouped GEMM, the rows after the last group come out as zeros.
__device__ void zero_padding_rows(const Arguments& args) {
  pdl_wait();
  const i64 start = TileScheduler(args.shape).end_of_last_group() * args.shape.n, end = args.shape.m * args.shape.n;
  for (i64 i = start + (blockIdx.x * 32 + lane_id()) * VEC_SIZE; i < end; i += gridDim.x * 32 * VEC_SIZE)
    *reinterpret_cast<OutVector*>(args.out.data + i) = {};
}

__device__ void consume_tiles(SharedStorage& shared, const TensorMap& out, const Arguments& args, int warp) {
  Epilogue epilogue(shared.staging[warp % (TOKENS / 16)], out, args.out, args.shape.n);
  Consumer consumer{shared, epilogue, 16 * warp, ceil_div<int>(args.shape.k, STAGE_K)};
  Pipeline<1>::State state;
  pdl_wait();
  for (TileScheduler scheduler(args.shape); scheduler.advance(); state.advance()) {
    const WorkTile work = scheduler.current();
    const int tokens = minimum(work.tokens, TOKENS);
    if (tokens > warp / 4 * 64) {
      Accumulators acc = {};
      consumer.mainloop(acc);
      shared.epilogue_pipeline.consumer_wait(state);
      if (tokens > 16 * warp) consumer.store_tile(acc, work.first_token, tokens, work.first_output);
    } else {
      consumer.skip_tile();
      shared.epilogue_pipeline.consumer_wait(state);
    }
    shared.epilogue_pipeline.empty->arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    scaled_mm(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap tail,
              const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap out,
              const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const int warp = uniform_warp_id(), producer = warp - CONSUMER_WARPS;
  if (producer == 0) {
    if (elect_one_sync()) prefetch_descriptors(weights, tokens, tail, out);
    shared.pipeline.init(1, MULTICAST * CONSUMER_WARPS);
    shared.scales_pipeline.init(32, 32 * CONSUMER_WARPS);
    shared.epilogue_pipeline.init(32, 32 * CONSUMER_WARPS);
  }
  fence_barrier_init_and_sync();
  if (producer >= 0) {
    if constexpr (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<2>();
    if (producer == 0) load_operands(shared, {tokens, tail, weights}, args.shape);
    if (producer == 1) load_epilogue_inputs(shared, args);
    if (producer == 2 && BLOCK_SCALES) load_block_scales(shared, args);
    if (producer == 3 && GROUPED) zero_padding_rows(args);
  } else {
    if constexpr (REALLOCATES_REGISTERS) warpgroup_reg_alloc<2>();
    consume_tiles(shared, out, args, warp);
  }
}
