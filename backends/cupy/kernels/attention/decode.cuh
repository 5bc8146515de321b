// Paged decode attention with split-KV (flash-decoding), in one launch.
//
// stream_k.cuh gives each worker its KV splits. The warps of a query tile take a split's KV tiles round-robin, each
// through a cp.async pipeline of its own, and synchronize only when the split ends: see combine.cuh.
#pragma once
#include "attention/online_softmax.cuh"
#include "attention/stream_k.cuh"
#include "ptx/griddepcontrol.cuh"

struct WarpStorage {
  union {
    KvTile stages[STAGES];
    PartialRow partials[ROWS];
  };
  bool is_last;
};

// Prefetches into L2 while the previous kernel runs. Lengths and pages seldom change at the last moment, and if they
// do, only the prefetch is wasted.
__device__ void prefetch_first_tiles(const Arguments& args, const TileCoord& coord) {
  const KvSplit split = StreamKScheduler<true>(args, coord.worker).first();
  if (!split.num_splits) return;
  KvLoader<true> loader(args, coord.kv_head, split);
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) loader.prefetch_next();
}

// `tile_storage` points at the storage of the query tile's first warp.
template <class Prologue>
__device__ void attend(const Arguments& args, const TileCoord& coord, const KvSplit& split, WarpStorage* tile_storage,
                       Prologue prologue) {
  WarpStorage& storage = tile_storage[warp_id() % TILE_WARPS];
  const Combiner combiner(args, coord, split);
  KvLoader<false> loader(args, coord.kv_head, split);
  prologue(coord, split);  // The loader's look-up in the block table is in flight meanwhile.
  OnlineSoftmax softmax(args, coord, split);
#pragma unroll 1
  for (KvTile& stage : storage.stages) loader.load_next(stage);
  int stage = 0;
#pragma unroll 1
  for (Count key = first_key_of_warp(split); key < split.end_key; key += TILE_WARPS * KEYS) {
    if (loader.done()) combiner.prefetch();
    cp_async_wait<STAGES - 1>();
    launch_dependents();  // Any earlier, the next GEMM's prefetch would delay the first loads.
    __syncwarp();
    softmax.update(storage.stages[stage], key);
    __syncwarp();
    loader.load_next(storage.stages[stage]);
    stage = (stage + 1) % STAGES;
  }
  softmax.finalize(storage.partials);
  combiner.run(tile_storage->partials, sizeof(WarpStorage), tile_storage->is_last);
}

// All the warps of a query tile call `prologue(coord, split)` before they read a split's query and cache.
template <class Prologue> __device__ void decode(const Arguments& args, Prologue prologue) {
  WarpStorage* tile_storage = shared_storage<WarpStorage[WARPS]>() + warp_id() / TILE_WARPS * TILE_WARPS;
  const TileCoord coord(args);
  if (PREFETCHES) prefetch_first_tiles(args, coord);
  wait_for_previous_kernel();
  StreamKScheduler<false> scheduler(args, coord.worker);
  for (KvSplit split = scheduler.first(); split.num_splits; split = scheduler.next())
    attend(args, coord, split, tile_storage, prologue);
}
