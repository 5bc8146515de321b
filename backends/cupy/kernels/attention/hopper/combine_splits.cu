// Ends a call of flash_attention.cu. It merges the splits of each row by their LSE, in a fixed order, and writes zeros
// for the tokens that belong to no sequence.
#include "attention/hopper/results.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  Schedule schedule;
  QueryStarts query_starts;
  Results results;
};

// These are four columns of one row, summed over some of its splits with the weights exp2(lse - largest).
struct Merged {
  float largest = LOWEST, weight = 0;
  Vector<float, 4> sums = {};

  __device__ void add(const Merged& other) {
    const float larger = fmaxf(largest, other.largest);
    const float own = exp2_approx(largest - larger), its = exp2_approx(other.largest - larger);
    largest = larger;
    weight = weight * own + other.weight * its;
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[i] = sums.at[i] * own + other.sums.at[i] * its;
  }

  __device__ Merged of_lane_xor(int mask) const {
    auto from_lane = [&](float value) { return __shfl_xor_sync(FULL_MASK, value, mask); };
    const float(&x)[4] = sums.at;
    const Vector<float, 4> its = {from_lane(x[0]), from_lane(x[1]), from_lane(x[2]), from_lane(x[3])};
    return {from_lane(largest), from_lane(weight), its};
  }
};

// A warp takes `lanes` times four columns of one row. With fewer than 32 such lanes, the others share out the splits.
__device__ void combine(const Results& results, const SplitTile& split, int kv_head, int row, int chunk, u32 lanes) {
  constexpr int BATCH = 4;  // The loads of a batch are in flight together.
  const int column = 4 * (chunk * lanes + lane_id() % lanes), ways = 32 / lanes;
  Merged merged;
  for (int first = lane_id() / lanes; first < split.splits && column < VALUE_DIM; first += BATCH * ways) {
    Merged batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (first + i * ways >= split.splits) continue;
      const u32 index = results.partial_index_of(split.first_partial + first + i * ways, kv_head, row);
      const float* sums = results.partials.out + index * PARTIAL_COLUMNS;
      batch[i] = {results.partials.lse[index], 1, Vector<float, 4>::load(sums, 1, column)};
    }
#pragma unroll
    for (const Merged& each : batch) merged.add(each);
  }
  for (int mask = lanes; mask < 32; mask *= 2) merged.add(merged.of_lane_xor(mask));
  if (lane_id() >= lanes) return;

  float lse = merged.largest + __log2f(merged.weight);
  const float share = results.add_sink(split.tile.head(kv_head, row), lse);
  const float factor = merged.weight == 0 ? 0 : __fdividef(share, merged.weight);
  const float(&x)[4] = merged.sums.at;
  const i64 index = results.index_of(split.tile, kv_head, row);
  const uint2 values = {pack<Out>(x[0] * factor, x[1] * factor).bits, pack<Out>(x[2] * factor, x[3] * factor).bits};
  store_columns(results.out + index * VALUE_DIM, column, values);
  if (results.lse && column == 0) results.lse[index] = lse * LN_2;
}

__device__ void write_zeros(const Results& results, int first_token, int end_token, u32 warp, u32 warps) {
  const i64 heads = results.kv_heads * GQA_RATIO;
  for (i64 index = first_token * heads + warp; index < end_token * heads; index += warps) {
    for (int column = 4 * lane_id(); column < VALUE_DIM; column += 128)
      store_columns(results.out + index * VALUE_DIM, column, {0, 0});
    if (results.lse && lane_id() == 0) results.lse[index] = minus_infinity();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) combine_splits(const __grid_constant__ Arguments args) {
  pdl_wait();
  const ScheduleHeader header = *args.schedule.header;
  const QueryStarts& starts = args.query_starts;
  const int first_token = starts.at(0), end_token = starts.at(starts.batch);
  // Adjacent tasks go to different blocks, so that a few of them spread over all the SMs.
  const u32 warp = warp_id() * gridDim.x + blockIdx.x, warps = gridDim.x * (THREADS / 32);
  const u32 lanes = header.most_splits > 32 ? 4 : header.most_splits > 16 ? 8 : header.most_splits > 8 ? 16 : 32;
  const u32 chunks = ceil_div<u32>(VALUE_DIM, 4 * lanes), rows = header.most_rows, kv_heads = args.results.kv_heads;
  for (u32 task = warp; task < header.split_tiles * kv_heads * rows * chunks; task += warps) {
    const u32 row = task / chunks % rows, tile_and_head = task / chunks / rows;
    const SplitTile split = args.schedule.split_tiles[tile_and_head / kv_heads];
    if (row < split.tile.rows) combine(args.results, split, tile_and_head % kv_heads, row, task % chunks, lanes);
  }
  write_zeros(args.results, 0, first_token, warp, warps);
  write_zeros(args.results, end_token, starts.tokens, warp, warps);
}
