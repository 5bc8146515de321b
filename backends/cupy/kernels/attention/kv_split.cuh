// A KV split: the part of one sequence's visible keys that one split-KV worker attends to.
#pragma once
#include "attention/arguments.cuh"
#include "ptx/pdl.cuh"

// This is split `index` of the sequence's `num_splits`. With `num_splits` 0, the worker has nothing left to do.
struct KvSplit {
  u32 sequence, index, num_splits;
  Count length, first_key, end_key;
};

// Combining splits costs about as much as two iterations of the mainloop, which takes TILE_WARPS KV tiles each time. So
// a sequence of no more KV tiles than this is never split.
constexpr u32 MAX_UNSPLIT_TILES = maximum<u32>(5, 3 * TILE_WARPS);

// SPECULATIVE is for use before `pdl_wait`: see `load_index`.
template <bool SPECULATIVE> __device__ Count load_length(const Arguments& args, u32 sequence) {
  return minimum<i64>(maximum<Length>(load_index<SPECULATIVE>(args.lengths.at(sequence)), 0), args.capacity);
}

__device__ inline Count first_visible_key(const Arguments& args, Count length) {
  return length - minimum<Count>(length, args.visible_keys);
}

__device__ inline Count count_kv_tiles(const Arguments& args, Count length) {
  return ceil_div<Count>(length - first_visible_key(args, length), KEYS);
}
