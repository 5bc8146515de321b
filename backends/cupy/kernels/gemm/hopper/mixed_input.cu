// The persistent, warp-specialized mixed-input GEMM for Hopper: weights of any `Format` (formats/format.cuh) in
// fragment_layout.py's order, times 16-bit tokens. Int4Format also takes int8 tokens (W4A8).
//
// wgmma takes only its 64-row operand from registers, so the operands are swapped (SWAP_AB): each consumer warp
// dequantizes the weights of 16 outputs, and multiplies them by all the tile's TOKENS. Otherwise the kernel is built
// like scaled_mm.cu in this folder.
//
// The two blocks of a cluster either have tiles that are adjacent along N and MULTICAST their tokens, or with SPLITS
// take half of K each. Under split-K a cluster has only one tile, and alternate warps of each block run the epilogue.
#include "gemm/hopper/mixed_input_consumers.cuh"
#include "gemm/hopper/tile_scheduler.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 32 * (TILES + 4);
constexpr bool REALLOCATES_REGISTERS = TOKENS * (INTEGER ? 2 : 1) >= 192 && TILES > 4;

template <class T> struct ConsumerFor { using Type = FloatConsumer<T>; };
template <> struct ConsumerFor<Int8> { using Type = IntegerConsumer<int>; };
using Consumer = ConsumerFor<In>::Type;

struct TensorMaps {
  const TensorMap &tokens, &tail, &codes, &scales, &zeros;
};

struct Arguments {
  const float* token_scales;
  View<const Bias, 1> bias;
  OutRows out;
  ProblemShape shape;
  WeightViews<Format> weights;  // These serve only the reads that do not go through TMA.
};

// Returns this block's range of K.
__device__ int2 k_range(int k) {
  const int length = ceil_div(k, SPLITS * STAGE_K) * STAGE_K, first = block_rank_in_cluster() % SPLITS * length;
  return {first, minimum(first + length, k)};
}

__device__ void load_operands(SharedStorage& shared, TensorMaps maps, const ProblemShape& shape) {
  const auto [first_k, last_k] = k_range(shape.k);
  // The first weights are prefetched into L2 while the previous kernel is still running.
  if (TileScheduler first(shape); first.advance()) {
    const int tile = first.current().first_output / 16, group = first_k / GROUP_WIDTH;
    for (int k = first_k; k < minimum(last_k, first_k + 1024); k += STAGE_K)
      if (elect_one_sync()) maps.codes.prefetch(tile, k / StageWeights::PART_K, 0);
    if (Format::HAS_SCALES && elect_one_sync()) {
      maps.scales.prefetch(tile, group, 0);
      if constexpr (Format::HAS_ZEROS) maps.zeros.prefetch(tile, group, 0);
    }
  }
  pdl_wait();
  PipelineState state;
  for (TileScheduler scheduler(shape); scheduler.advance();) {
    const WorkTile work = scheduler.current();
    const int tile = work.first_output / 16, rows = minimum(work.tokens, TOKENS);
    for (u32 k = first_k; k < u32(last_k); k += STAGE_K, state.advance()) {
      shared.pipeline.producer_acquire(state);
      if (!elect_one_sync()) continue;
      Stage& stage = shared.stages[state.index];
      Mbarrier& full = shared.pipeline.full[state.index];
      full.arrive_expect_tx(DEPTH * rows * 128 + StageWeights::BYTES);
      stage.weights.load({maps.codes, maps.scales, maps.zeros}, full, tile, k);
#pragma unroll
      for (int d = 0; d < DEPTH; ++d)
        if (rows == TOKENS)
          stage.tokens[d].load(maps.tokens, full, 0, work.first_token, k + BOX_K * d);
        else
          stage.tokens[d].load_tail(maps.tail, full, work.first_token, k + BOX_K * d);
    }
  }
  shared.pipeline.producer_tail(state);
}

__device__ void load_epilogue_inputs(SharedStorage& shared, const Arguments& args) {
  pdl_wait();
  Pipeline<1>::State state;
  for (TileScheduler scheduler(args.shape); scheduler.advance(); state.advance()) {
    const WorkTile work = scheduler.current();
    shared.epilogue_pipeline.producer_acquire(state);
    for (int i = lane_id(); i < OUTPUTS; i += 32) {
      const bool valid = args.bias.data && work.first_output + i < args.shape.n;
      shared.epilogue_inputs.bias[i] = valid ? to_float(args.bias.at(work.first_output + i)) : 0;
      if constexpr (Format::HAS_OUTPUT_SCALES) {
        const int output = minimum<int>(work.first_output + i, args.shape.n - 1);
        shared.epilogue_inputs.output_scales[i] = args.weights.output_scale(output);
      }
    }
    for (int i = lane_id(); INTEGER && i < minimum(work.tokens, TOKENS); i += 32)
      (&shared.epilogue_inputs.token_scales->x)[i] = args.token_scales[work.first_token + i];
    shared.epilogue_pipeline.full->arrive();
  }
}

// The split-K reduction: a warp either sends its accumulators to its counterpart in the other block through distributed
// shared memory, or adds that warp's to its own. Returns whether this warp now holds the sums over all of K.
__device__ bool reduce_split_k(SharedStorage& shared, Accumulators& acc, int warp) {
  auto& buffer = shared.split_k[warp / SPLITS];
  const bool receives = warp % SPLITS == block_rank_in_cluster();
  if (receives) buffer.wait(lane_id() == 0);
#pragma unroll
  for (int i = 0; i < TOKENS / 8; ++i) {
    float* four = acc + 4 * i;
    const float4& other = buffer.own_slot()[i][lane_id()];
    if (receives)
      four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
    else
      buffer.send(warp % SPLITS, other, float4{four[0], four[1], four[2], four[3]});
  }
  return receives;
}

__device__ void consume_tiles(SharedStorage& shared, const TensorMap& out, const Arguments& args, int warp) {
  Epilogue epilogue(shared.staging[warp / SPLITS], out, args.out, args.shape.n);
  const auto [first_k, last_k] = k_range(args.shape.k);
  Consumer consumer{{shared, warp, first_k, last_k}};
  Pipeline<1>::State state;
  pdl_wait();
  for (TileScheduler scheduler(args.shape); scheduler.advance(); state.advance()) {
    const WorkTile work = scheduler.current();
    Accumulators acc = {};
    const Normalizer normalizer(args.weights, minimum<int>(work.first_output + 16 * warp, args.shape.n - 1) / 16);
    consumer.mainloop(acc, normalizer);
    if (SPLITS > 1 && !reduce_split_k(shared, acc, warp)) break;
    shared.epilogue_pipeline.consumer_wait(state);
    const EpilogueInputs& inputs = shared.epilogue_inputs;
    const float bias[] = {inputs.bias[16 * warp + quad_id()], inputs.bias[16 * warp + quad_id() + 8]};
    float factors[] = {normalizer.factor(0), normalizer.factor(1)};
    if constexpr (Format::HAS_OUTPUT_SCALES) {
      const float* scales = inputs.output_scales + 16 * warp + quad_id();
      factors[0] *= scales[0], factors[1] *= scales[8];
    }
    auto values = [&](int token, int lower) {
      const float factor = factors[lower];
      const float2 scales = INTEGER ? inputs.token_scales[token / 2 + lane_in_quad()] : float2{factor, factor};
      const float* pair = acc + token / 2 + 2 * lower;
      return pack<Out>(pair[0] * scales.x + bias[lower], pair[1] * scales.y + bias[lower]);
    };
    epilogue.store(values, work.first_token, work.tokens, work.first_output + 16 * warp);
    shared.epilogue_pipeline.empty->arrive();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mixed_input(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap tail,
                const __grid_constant__ TensorMap codes, const __grid_constant__ TensorMap scales,
                const __grid_constant__ TensorMap zeros, const __grid_constant__ TensorMap out,
                const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const int warp = uniform_warp_id(), producer = warp - TILES;
  if (producer == 0) {
    if (elect_one_sync()) prefetch_descriptors(codes, scales, zeros, tokens, tail, out);
    shared.pipeline.init(1, MULTICAST * TILES);
    shared.epilogue_pipeline.init(32, 32 * TILES);
    if (SPLITS > 1 && lane_id() < TILES / SPLITS) shared.split_k[lane_id()].init();
  }
  fence_barrier_init_and_sync();
  if (producer >= 0) {
    if constexpr (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<TILES / 4>();
    if (producer == 0) load_operands(shared, {tokens, tail, codes, scales, zeros}, args.shape);
    if (producer == 1) load_epilogue_inputs(shared, args);
  } else {
    if constexpr (REALLOCATES_REGISTERS) warpgroup_reg_alloc<TILES / 4>();
    consume_tiles(shared, out, args, warp);
  }
}
