// Split-KV scheduling for a few sequences, in which each sequence has its own workers and each worker has one split.
//
//   sequences  | 0 . . . . . . . . . . . . . . | 1 . | 2 . . . . . . . . |
//   workers    |    0     |    1     |    2    |  3  |    4    |    5    |  6 is idle
//
// Under stream_k.cuh's equal ranges, a worker that goes on to a second sequence waits for memory again and combines
// again. Over short contexts that takes longer than the few more mainloop iterations that this schedule needs.
#pragma once
#include "attention/kv_split.cuh"

// Finds how many workers this lane's sequence needs, which is none past the batch. Returns false if there are too few.
__device__ inline bool count_splits(const Arguments& args, Count kv_tiles, u32& needed) {
  constexpr u32 TRIES = 5, STEP = ceil_div(TILE_WARPS, 2);
  const u32 workers = args.workers;
  // The limit on a worker's KV tiles starts at about an equal part, and grows by half an iteration at each try.
  Count limit = maximum<Count>(ceil_div<Count>(warp_reduce_sum(kv_tiles), workers * STEP) * STEP, TILE_WARPS);
#pragma unroll 1
  for (u32 tried = 0; tried < TRIES; ++tried, limit += STEP) {
    needed = kv_tiles <= MAX_UNSPLIT_TILES ? lane_id() < u32(args.batch) : ceil_div(kv_tiles, limit);
    if (ONE_SEQUENCE || warp_reduce_sum(needed) <= workers) return true;
  }
  return false;
}

// Finds a worker's only split, or returns false if there are too few workers. All workers return the same answer. Lane
// i handles sequence i.
template <bool SPECULATIVE> __device__ bool find_only_split(const Arguments& args, u32 worker, KvSplit& split) {
  const u32 batch = args.batch;
  const Count length = lane_id() < batch ? load_length<SPECULATIVE>(args, lane_id()) : 0;
  u32 needed;
  if (!count_splits(args, count_kv_tiles(args, length), needed)) return false;
  const u32 first_worker = ONE_SEQUENCE ? 0 : warp_inclusive_sum(needed) - needed;
  const u32 sequence = ONE_SEQUENCE ? 0 : __popc(__ballot_sync(FULL_MASK, first_worker + needed <= worker)) % 32;
  const u32 index = worker - __shfl_sync(FULL_MASK, first_worker, sequence);
  const u32 num_splits = __shfl_sync(FULL_MASK, needed, sequence);
  if (index >= num_splits) return true;  // This worker is idle, and its `sequence` has wrapped round to 0.
  const Count keys = __shfl_sync(FULL_MASK, length, sequence);
  const Count split_size = ceil_div<Count>(count_kv_tiles(args, keys), num_splits) * KEYS;
  const Count first_key = first_visible_key(args, keys) + index * split_size;
  split = {sequence, index, num_splits, keys, first_key, minimum(first_key + split_size, keys)};
  return true;
}
