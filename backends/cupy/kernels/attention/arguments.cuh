// The arguments of decode attention, which mirror infiniops/ops/attention_decode.py, and its query tiles (GQA packing).
//
// A row is one head of one query token. A query tile packs up to ROWS rows that share a KV head, so that the cache is
// read once, and TILE_WARPS warps of a block compute it. A split-KV worker is enough such groups of warps for all the
// query tiles of a sequence.
#pragma once
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"

constexpr int PADDED_DIM = 32 * ceil_div(HEAD_DIM, 32), ROWS = 8 * ROW_TILES;

// This is one row's attention over some of its keys: the normalized output, and the log-sum-exp (LSE) in base 2.
struct alignas(16) PartialRow {
  float out[PADDED_DIM];
  // Each level of combine.cuh's tree has its own LSE, as it works in place while all of a row's threads read the LSE.
  float lse[4];
};

struct Arguments {
  View<const Query, 4> query;
  View<const Cached, 4> keys, values;
  View<const KeyScale, 3> key_scales;
  View<const ValueScale, 3> value_scales;
  View<const Length, 1> lengths;
  View<const Page, 2> block_table;
  View<const Sink, 1> sinks;
  View<const Slope, 1> slopes;
  Out* out;
  float* lse;
  i64 batch, tokens, kv_heads, pages, capacity;
  i64 visible_keys;  // A sequence's query tokens together see at most this many of its last keys.
  i64 window, workers, tiles_per_worker;
  i64 range_numerator, range_denominator;  // A worker's stream-K range is this fraction of all the work.
  double scale, softcap, v_factor;
  PartialRow* partials;  // The workspace holds [tiles_per_worker, 2 workers, ROWS] of these, and then the counters.

  // The arrival counters are [tiles_per_worker, workers].
  __device__ u64* counters() const {
    return reinterpret_cast<u64*>(partials + u32(tiles_per_worker) * u32(workers) * 2 * ROWS);
  }
};

// These are the coordinates of this warp's query tile. Adjacent tiles take adjacent KV heads, which lie side by side in
// a page.
struct TileCoord {
  u32 worker, tile, kv_head, first_row, rows;

  __device__ explicit TileCoord(const Arguments& args) {
    // The shuffle tells the compiler that everything derived from this index is warp-uniform.
    const u32 index = __shfl_sync(FULL_MASK, (blockIdx.x * WARPS + warp_id()) / TILE_WARPS, 0);
    const u32 tiles_per_worker = args.tiles_per_worker, kv_heads = args.kv_heads;
    worker = index / tiles_per_worker;
    tile = index % tiles_per_worker;
    kv_head = tile % kv_heads;
    first_row = tile / kv_heads * ROWS;
    rows = minimum<u32>(args.tokens * GQA_RATIO - first_row, ROWS);
  }

  __device__ u32 token(int row) const { return (first_row + row) / GQA_RATIO; }
  __device__ u32 head(int row) const { return kv_head * GQA_RATIO + (first_row + row) % GQA_RATIO; }
};

__device__ inline u32 thread_in_tile() { return threadIdx.x % (32 * TILE_WARPS); }

__device__ inline void sync_tile_warps() {
  if constexpr (TILE_WARPS == 1)
    __syncwarp();
  else
    named_barrier_sync<32 * TILE_WARPS>(TILE_WARPS == WARPS ? 0 : warp_id() / TILE_WARPS);
}
