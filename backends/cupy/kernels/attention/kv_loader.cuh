// The paged KV loader, which copies a KV tile of KEYS keys and values at a time to shared memory with cp.async.
#pragma once
#include "attention/kv_split.cuh"
#include "common/tile.cuh"

// A key and its value share a row, so that small heads fill its 128 bytes.
template <class T> using KvRows = Tile<T, KEYS, 2 * PADDED_DIM, CACHE_COPY_BYTES, L2_PREFETCH_BYTES>;

struct KvTile {
  KvRows<Cached> rows;
  float key_scales[KEYS], value_scales[KEYS];
};

__device__ inline Count first_key_of_warp(const KvSplit& split) {
  return split.first_key + warp_id() % TILE_WARPS * KEYS;
}

// This iterates over a warp's KV tiles in a split. Lane i handles key i % KEYS of each tile, and looks up its page in
// the block table one tile ahead.
template <bool SPECULATIVE> class KvLoader {
 public:
  __device__ KvLoader(const Arguments& args, u32 kv_head, const KvSplit& split)
      : args(args), kv_head(kv_head), sequence(split.sequence), start(first_key_of_warp(split)), end(split.end_key) {
    look_up_page();
  }

  // Keys and values past the end are zero-filled, as are their scales, since their slots may hold NaN.
  __device__ void load_next(KvTile& kv) {
    if (!done()) {
      copy(kv.rows, 0, args.keys);
      copy(kv.rows, PADDED_DIM, args.values);
      if (KEY_SCALES) copy(kv.key_scales, args.key_scales);
      if (VALUE_SCALES) copy(kv.value_scales, args.value_scales);
      advance();
    }
    cp_async_commit();
  }

  __device__ bool done() const { return start >= end; }

  // Prefetches the next tile into L2.
  __device__ void prefetch_next() {
    if (CACHE_COPY_BYTES && start + lane_id() % KEYS < end) {
#pragma unroll
      for (int d = 0; d < HEAD_DIM; d += 128 / sizeof(Cached)) {
        prefetch_l2(address_in(args.keys) + d);
        prefetch_l2(address_in(args.values) + d);
      }
    }
    advance();
  }

 private:
  __device__ int valid_keys() const { return minimum<Count>(end - start, KEYS); }

  __device__ void advance() {
    start += TILE_WARPS * KEYS;
    look_up_page();
  }

  __device__ void look_up_page() {
    const Count position = start + lane_id() % KEYS;
    if constexpr (PAGE_SIZE == 0) {  // The cache is dense, with a page for each sequence.
      page = sequence;
      offset = position;
    } else if (position < end) {
      page = load_index<SPECULATIVE>(args.block_table.at(sequence, position / PAGE_SIZE));
      offset = position % PAGE_SIZE;
    }
  }

  // Returns the address of this lane's key, value or scale.
  template <class T, int RANK> __device__ const T* address_in(const View<const T, RANK>& view) const {
    const Count safe_page = minimum<Count>(page, args.pages - 1);
    return view.data + safe_page * view.stride[0] + offset * view.stride[1] + kv_head * view.stride[2];
  }

  __device__ void copy(KvRows<Cached>& rows, int first_column, const View<const Cached, 4>& cache) const {
    constexpr int VEC_SIZE = KvRows<Cached>::VEC_SIZE, VECS = PADDED_DIM / VEC_SIZE;
    constexpr int LANES_PER_KEY = minimum(VECS & -VECS, 8);
    constexpr int UNROLL = CACHE_COPY_BYTES == 16 ? VECS : 2;
    const i64 row = reinterpret_cast<i64>(address_in(cache)), column_stride = CACHE_COPY_BYTES ? 1 : cache.stride[3];
    const u32 lane_offset = rows.offset(lane_id() / LANES_PER_KEY, lane_id() % LANES_PER_KEY * VEC_SIZE);
#pragma unroll
    for (int pass = 0; pass < KEYS; pass += 32 / LANES_PER_KEY) {
      const int key = pass + lane_id() / LANES_PER_KEY;
      const Cached* from = reinterpret_cast<const Cached*>(__shfl_sync(FULL_MASK, row, key));
#pragma unroll UNROLL
      for (int vector = 0; vector < VECS; vector += LANES_PER_KEY) {
        const int d = (vector + lane_id() % LANES_PER_KEY) * VEC_SIZE;
        const bool valid = key < valid_keys() && (HEAD_DIM == PADDED_DIM || d < HEAD_DIM);
        rows.copy_vector(lane_offset, rows.offset(pass, first_column + vector * VEC_SIZE), from + d * column_stride,
                         valid);
      }
    }
  }

  template <class Scale> __device__ void copy(float (&to)[KEYS], const View<const Scale, 3>& scales) const {
    if (lane_id() >= KEYS) return;
    if constexpr (sizeof(Scale) == 4)
      cp_async<4>(&to[lane_id()], address_in(scales), lane_id() < valid_keys());
    else
      to[lane_id()] = lane_id() < valid_keys() ? to_float(*address_in(scales)) : 0;
  }

  const Arguments& args;
  u32 kv_head, sequence;
  Count start, end, offset = 0;
  Page page = 0;
};
