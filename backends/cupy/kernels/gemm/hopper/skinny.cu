// The skinny mixed-input GEMM for Hopper: prepacked weights of any `Format` (formats/format.cuh), times a few 16-bit
// tokens. If GATED, it also applies the SiLU gate between the two halves of the weight's rows.
//
// Its warps multiply as those of ../mixed_input.cu do, with mma.sync. On Hopper that instruction issues in turn with
// all others, so at 16 tokens instructions run out before memory bandwidth does. Here one producer warp loads every
// stage by TMA, which frees the others from the copies and from block-wide barriers. Blocks are persistent, so
// the producer loads the next tile during an epilogue.
#include "common/tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/hopper/pipeline.cuh"
#include "gemm/hopper/tma_weights.cuh"
#include "gemm/warp_mma_mixed_input.cuh"
#include "ptx/pdl.cuh"
#include "ptx/sync.cuh"

constexpr int PARTS = GATED ? 2 : 1, PART_TILES = OUTPUTS / 16 / PARTS;
static_assert(sizeof(In) == 2 && TOKENS % 8 == 0 && CLUSTER == 1 && OUTPUTS % (16 * PARTS) == 0);

using PartWeights = TmaWeights<Format, PART_TILES, STAGE_K>;

struct Arguments {
  WeightViews<Format> weights;  // These serve only the reads that do not go through TMA.
  GemmParams params;
  i64 prefetched_k;  // This many columns of the weight go to L2 while the previous kernel runs.
};

// This iterates over a block's tiles, each of which has all the tokens and all of K.
struct WorkTile {
  static constexpr int WIDTH = OUTPUTS / PARTS, first_token = 0;
  int first_output, outputs, tokens, n;

  __device__ explicit WorkTile(const GemmParams& params, int first_output = blockIdx.x * WIDTH)
      : first_output(first_output), outputs(minimum<int>(params.n - first_output, WIDTH)), tokens(params.m),
        n(params.n) {}

  __device__ bool exists() const { return outputs > 0; }
  __device__ WorkTile next(const GemmParams& p) const { return WorkTile(p, first_output + gridDim.x * WIDTH); }

  // Returns the first of its tiles of 16 rows in one part of the weight.
  __device__ int first_tile(int part) const { return (first_output + part * n) / 16; }
};

// TMA swizzles rows of at most 128 bytes, so each 64 columns of the tokens are a box below the previous one. A box has
// only as many rows as there are tokens, because TMA is slow to fill rows that are out of bounds.
struct alignas(1024) StageTokens : Tile<In, STAGE_K / 64 * TOKENS, 64, 16> {};

// This reads a stage's tokens for `warp_mma_mixed_input`. Rows past the batch reach only their own columns of the mma.
struct WarpTokens {
  const StageTokens* stage;
  u32 lane_offsets[WARP_K / 64];

  __device__ WarpTokens(u32 box_rows, u32 first_column) {
#pragma unroll
    for (int box = 0; box < WARP_K / 64; ++box) {
      const u32 offset = StageTokens::offset((first_column / 64 + box) * box_rows + lane_id() % 8, lane_id() / 8 * 8);
      lane_offsets[box] = __shfl_sync(FULL_MASK, offset, lane_id());  // The mainloop would otherwise compute it again.
    }
  }

  // The offsets already start at this warp's first column.
  __device__ const WarpTokens& from_column(u32) const { return *this; }

  __device__ Fragment<In> b_fragments(int row, int column) const {
    Fragment<In> f;
    ldmatrix_x4<false>(f.at[0].bits, f.at[1].bits, f.at[2].bits, f.at[3].bits,
                       stage->address(lane_offsets[column / 64], stage->offset(row, column % 64)));
    return f;
  }
};

// This reads a stage's weights for `warp_mma_mixed_input`. With odd ROW_WARPS, one warp has tiles of both parts.
struct WarpWeights {
  using Stage = PartWeights[PARTS];

  __device__ static u32 part_of(u32 tile) { return GATED && (ROW_WARPS % 2 ? tile : row_tile(0)) >= PART_TILES; }

  __device__ Codes codes(const Stage& stage, u32 tile, int offset) const {
    return stage[part_of(tile)].codes<In>(tile - part_of(tile) * PART_TILES, offset);
  }

  __device__ GroupScales<Format> group(const Stage& stage, u32 tile, u32 stage_start, int offset) const {
    return stage[part_of(tile)].group(tile - part_of(tile) * PART_TILES, stage_start, offset);
  }
};

// The launcher computes its size.
struct SharedStorage {
  StageTokens tokens[STAGES];
  WarpWeights::Stage weights[STAGES];
  SlicedKSums sums;
  SplitKSums split_k;  // The epilogue takes this, although K is not split.
  Pipeline<STAGES> pipeline;
};

__device__ void prefetch_stages(WeightMaps maps, const WorkTile& work, const Arguments& args) {
#pragma unroll 1
  for (int k = 0; k < minimum<int>(args.prefetched_k, args.params.k); k += STAGE_K)
#pragma unroll
    for (int part = 0; part < PARTS; ++part) PartWeights::prefetch(maps, work.first_tile(part), k);
}

// A stage has only a few bytes of each tile's scales and zero points, and DRAM is slow to serve such pieces. All of a
// tile's are contiguous, so one prefetch brings them into L2.
__device__ void prefetch_groups(const WorkTile& work, const WeightViews<Format>& weights) {
  const auto prefetch = [&](const auto& view, int part) {
    const u32 bytes = ceil_div(work.outputs, 16) * view.stride[0] * sizeof(*view.data);
    prefetch_l2_bulk(&view.at(work.first_tile(part), 0), bytes);
  };
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    if constexpr (Format::HAS_ZEROS) prefetch(weights.zeros, part);
    if constexpr (Format::HAS_SCALES) prefetch(weights.scales, part);
  }
}

// If the stages together are all of K, each meets the same tokens in every tile, and loads them only once.
__device__ void load_tiles(SharedStorage& shared, const TensorMap& tokens, WeightMaps maps, const Arguments& args) {
  u32 token_bytes = args.params.m * STAGE_K * sizeof(In);
  Pipeline<STAGES>::State state;
#pragma unroll 1
  for (WorkTile work(args.params); work.exists(); work = work.next(args.params)) {
#pragma unroll 1
    for (u32 k = 0; k < u32(args.params.k); k += STAGE_K, state.advance()) {
      Mbarrier& full = shared.pipeline.full[state.index];
      shared.pipeline.producer_acquire(state);
      full.arrive_expect_tx(token_bytes + PARTS * PartWeights::BYTES);
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        shared.weights[state.index][part].load<true>(maps, full, work.first_tile(part), k);
      if (token_bytes) tokens.load<1>(&shared.tokens[state.index], full, k / 64, 0, 0);
    }
    if (args.params.k == STAGES * STAGE_K) token_bytes = 0;
    if (const WorkTile next = work.next(args.params); next.exists()) prefetch_groups(next, args.weights);
  }
}

__device__ void consume_tiles(SharedStorage& shared, const Arguments& args) {
  const int offset = k_slice() * WARP_K, last_k = args.params.k;
  WarpTokens tokens(args.params.m, offset);
  Pipeline<STAGES>::State state;
#pragma unroll 1
  for (WorkTile work(args.params); work.exists(); work = work.next(args.params)) {
    Epilogue<PARTS> epilogue(args.params, work.first_output);
    epilogue.load_inputs(args.weights);
    WarpAcc<float> acc = {};
#pragma unroll 1
    for (int k = 0; k < last_k; k += STAGE_K, state.advance()) {
      tokens.stage = &shared.tokens[state.index];
      shared.pipeline.consumer_wait(state);
      if (k + offset < last_k)  // Past the end of K, TMA has filled the stage with zeros.
        warp_mma_mixed_input<Format>(acc, WarpWeights{}, shared.weights[state.index], tokens, k, offset);
      shared.pipeline.empty[state.index].arrive();
    }
    // A later tile must wait until every warp has read the previous one's sums.
    if (work.first_output >= gridDim.x * work.WIDTH) named_barrier_sync<THREADS>(1);
    shared.sums.store(acc);
    named_barrier_sync<THREADS>(1);
    epilogue.store(shared.sums, shared.split_k, work, [](i64) { return 1.f; });
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS + 32, BLOCKS_PER_SM)
    skinny(const __grid_constant__ TensorMap tokens, const __grid_constant__ TensorMap codes,
           const __grid_constant__ TensorMap scales, const __grid_constant__ TensorMap zeros,
           const __grid_constant__ Arguments args) {
  SharedStorage& shared = shared_storage<SharedStorage>();
  const int warp = uniform_warp_id();
  const bool produces = warp == THREADS / 32;
  if (warp == 0) shared.pipeline.init(1, THREADS);
  if (warp == 1 && elect_one_sync()) prefetch_groups(WorkTile(args.params), args.weights);
  if (produces && elect_one_sync()) {
    prefetch_descriptors(codes, scales, zeros, tokens);
    prefetch_stages({codes, scales, zeros}, WorkTile(args.params), args);
  }
  fence_barrier_init_and_sync();
  pdl_wait();
  if (!produces)
    consume_tiles(shared, args);
  else if (elect_one_sync())
    load_tiles(shared, tokens, {codes, scales, zeros}, args);
}
