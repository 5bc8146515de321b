// Plans a ragged batch on the device, in one block: it lists the query tiles, longest first, and splits the keys of
// those that would leave SMs idle (split-KV).
//
// Each warp estimates the running time under one limit on a split's length, and the best limit wins. Costs count KV
// tiles. The order of the list may vary from run to run, but the splits, and so the results, do not.
#include "attention/hopper/schedule.cuh"
#include "ptx/pdl.cuh"

constexpr int WARPS = 16, UNLIMITED = 1 << 30;

// These are the costs of starting and ending one piece of work, and of having anything to combine.
constexpr float WORK_COST = 1, COMBINE_COST = 1.5f;

struct Arguments {
  Schedule schedule;
  QueryStarts query_starts;
  View<const Length, 1> lengths;
  i64 kv_heads, capacity, window, blocks, most_partials;
  double partial_row_cost;
};

// A sequence's entries begin at these places in the schedule's lists.
struct Places {
  int work, partial, split_tile;
};

class Sequence {
 public:
  // Where the starts fall, a sequence gives up the tokens that an earlier one claims, or the lists would overflow.
  __device__ Sequence(const Arguments& args, int index, bool falls)
      : index(index), window(args.window), first_token(args.query_starts.at(index)) {
#pragma unroll 1
    for (int earlier = 0; falls && earlier < index; ++earlier)
      first_token = maximum(first_token, args.query_starts.at(earlier));
    const int tokens = maximum(args.query_starts.at(index + 1) - first_token, 0);
    rows = tokens * GQA_RATIO;
    first_position = clamp<i64>(args.lengths.at(index), 0, args.capacity) - tokens;
  }

  __device__ int tiles() const { return ceil_div<u32>(rows, ROWS); }
  __device__ int tile_rows() const { return minimum(rows, ROWS); }
  __device__ int longest() const { return kv_tiles(whole(tiles() - 1)); }
  __device__ float cost() const { return tiles() * (0.5f * (kv_tiles(whole(0)) + longest())); }
  __device__ int splits(int limit) const { return ceil_div<u32>(longest(), limit); }

  // Writes every `step`-th entry from `first` on. The last query tile sees the most keys, so it comes first.
  __device__ void write(const Arguments& args, Places places, u32 splits, u32 first, u32 step) const {
#pragma unroll 1
    for (u32 entry = first; entry < tiles() * splits; entry += step) {
      Work work = whole(tiles() - 1 - entry / splits);
      if (splits > 1) {
        const int split = entry % splits, keys = ceil_div<u32>(kv_tiles(work), splits) * KEYS;
        const int start = work.first_key / KEYS * KEYS + split * keys;
        work.first_key = clamp(start, work.first_key, work.end_key);
        work.end_key = minimum(start + keys, work.end_key);
        work.partial = places.partial + entry;
        if (split == 0)
          args.schedule.split_tiles[places.split_tile + entry / splits] = {work.tile, work.partial, int(splits)};
      }
      args.schedule.works[places.work + entry] = work;
    }
  }

 private:
  __device__ Work whole(int tile_index) const {
    const QueryTile tile{index, first_token, tile_index * ROWS, minimum(rows - tile_index * ROWS, ROWS)};
    const int end = maximum(first_position + tile.token_in_sequence(tile.rows - 1) + 1, 0);
    return {tile, first_position, maximum(first_position + tile.token_in_sequence(0) + 1 - window, 0), end, -1};
  }

  __device__ static int kv_tiles(const Work& work) {
    return maximum<int>(ceil_div<u32>(work.end_key, KEYS) - u32(work.first_key) / KEYS, 1);
  }

  int index, window, first_token, rows, first_position;
};

// Every thread of the block must call this.
__device__ bool starts_fall(const QueryStarts& starts) {
  if (!starts.starts.data) return false;
  bool falls = false;
#pragma unroll 1
  for (int index = threadIdx.x; index < starts.batch; index += 32 * WARPS)
    falls |= starts.at(index + 1) < starts.at(index);
  return __syncthreads_or(falls);
}

// Warp 0 tries no splits at all. The others try from 1.8 down to 0.35 times one block's share of the work.
__device__ int candidate_limit(const Arguments& args, bool falls) {
  float cost = 0;
#pragma unroll 1
  for (int index = lane_id(); index < args.query_starts.batch; index += 32)
    if (const Sequence sequence(args, index, falls); sequence.tiles()) cost += sequence.cost();
  const float share = warp_reduce_sum(cost) * int(args.kv_heads) / int(args.blocks);
  return warp_id() == 0 ? UNLIMITED : clamp<float>(ceilf(share * exp2f(1 - warp_id() / 6.f)), 1, UNLIMITED);
}

// The time is that of the longest piece of work, or of whole waves of average ones.
__device__ float estimate_time(const Arguments& args, bool falls, int limit) {
  float works = 0, partials = 0, cost = 0, longest = 0;
#pragma unroll 1
  for (int index = lane_id(); index < args.query_starts.batch; index += 32) {
    const Sequence sequence(args, index, falls);
    if (!sequence.tiles()) continue;
    const int splits = sequence.splits(limit);
    const float count = float(sequence.tiles()) * splits;
    const float overhead = WORK_COST + (splits > 1) * sequence.tile_rows() * float(args.partial_row_cost);
    works += count;
    partials += (splits > 1) * count;
    cost += sequence.cost() + count * overhead;
    longest = fmaxf(longest, ceil_div<u32>(sequence.longest(), splits) + overhead);
  }
  works = fmaxf(warp_reduce_sum(works), 1), partials = warp_reduce_sum(partials), cost = warp_reduce_sum(cost);
  longest = __uint_as_float(warp_reduce_max<32>(__float_as_uint(longest)));
  const float waves = ceilf(works * int(args.kv_heads) / int(args.blocks));
  return partials > args.most_partials ? 3e38f : fmaxf(longest, waves * cost / works) + (partials > 0) * COMBINE_COST;
}

// A counting sort orders the sequences by the length of their work, in 32 buckets with two to each power of two.
__device__ int bucket_of(const Sequence& sequence, int splits) {
  const float length = ceil_div<u32>(sequence.longest(), splits);
  return 31 - minimum<int>((__float_as_uint(length) - __float_as_uint(1)) >> 22, 31);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) schedule_attention(const __grid_constant__ Arguments args) {
  __shared__ int limits[WARPS], partials;
  __shared__ u32 times[WARPS], buckets[32];
  __shared__ ScheduleHeader header;
  if (threadIdx.x < 32) buckets[threadIdx.x] = 0;
  if (threadIdx.x == 0) header = {}, partials = 0;
  pdl_wait();
  const bool falls = starts_fall(args.query_starts);
  const int candidate = candidate_limit(args, falls);
  const float time = estimate_time(args, falls, candidate);
  const u32 time_and_warp = __float_as_uint(time) / WARPS * WARPS + warp_id();  // Positive floats sort as integers.
  if (lane_id() == 0) limits[warp_id()] = candidate, times[warp_id()] = time_and_warp;
  __syncthreads();
  const int limit = limits[__reduce_min_sync(FULL_MASK, times[lane_id() % WARPS]) % WARPS];

  // Adjacent sequences go to different warps, as a warp writes a long sequence's entries together.
  const int batch = args.query_starts.batch, own = lane_id() * WARPS + warp_id();
#pragma unroll 1
  for (int index = own; index < batch; index += 32 * WARPS)
    if (const Sequence sequence(args, index, falls); sequence.tiles()) {
      const int splits = sequence.splits(limit);
      atomicAdd(&buckets[bucket_of(sequence, splits)], sequence.tiles() * splits);
    }
  __syncthreads();
  if (warp_id() == 0) {
    const u32 count = buckets[lane_id()], end = warp_inclusive_sum(count);
    buckets[lane_id()] = end - count;
    if (lane_id() == 31) header.works = end;
  }
  __syncthreads();

  for (int first = 0; first < batch; first += 32 * WARPS) {
    const Sequence sequence(args, minimum(first + own, batch - 1), falls);
    const int splits = first + own < batch && sequence.tiles() ? sequence.splits(limit) : 0;
    const int entries = sequence.tiles() * splits;
    Places places = {};
    if (entries) places.work = atomicAdd(&buckets[bucket_of(sequence, splits)], entries);
    if (splits > 1) {
      places.partial = atomicAdd(&partials, entries);
      places.split_tile = atomicAdd(&header.split_tiles, sequence.tiles());
      atomicMax(&header.most_splits, splits);
      atomicMax(&header.most_rows, sequence.tile_rows());
    }
    if (entries && entries <= 2) sequence.write(args, places, splits, 0, 1);
    for (u32 lanes = __ballot_sync(FULL_MASK, entries > 2); lanes; lanes &= lanes - 1) {
      auto from_lane = [&](int value) { return __shfl_sync(FULL_MASK, value, __ffs(lanes) - 1); };
      const Places its = {from_lane(places.work), from_lane(places.partial), from_lane(places.split_tile)};
      Sequence(args, from_lane(first + own), falls).write(args, its, from_lane(splits), lane_id(), 32);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *args.schedule.header = header;
}
