// Bringing KEYS keys and values at a time from their pages to shared memory.
#pragma once
#include "attention/kv_split.cuh"
#include "common/tile.cuh"

// A key and its value share a row, so that small heads fill its 128 bytes.
template <class T> using ChunkRows = Tile<T, KEYS, 2 * WIDTH, CACHE_COPY_BYTES, FETCH_BYTES>;

struct Chunk {
  ChunkRows<Cached> rows;
  float key_scales[KEYS], value_scales[KEYS];
};

__device__ inline Count first_key_of_warp(const Stretch& stretch) { return stretch.first_key + warp() % CREW * KEYS; }

// Walks a warp's chunks of a stretch. Lane i follows key i % KEYS of each chunk, and looks up its page one chunk ahead.
template <bool EARLY> class ChunkReader {
 public:
  __device__ ChunkReader(const Arguments& args, u32 kv_head, const Stretch& stretch)
      : args(args), kv_head(kv_head), sequence(stretch.sequence), start(first_key_of_warp(stretch)),
        end(stretch.end_key) {
    look_up();
  }

  // Keys past the end become zeros, scales and all: their slots may hold NaN.
  __device__ void start_copying(Chunk& chunk) {
    if (!has_ended()) {
      copy(chunk.rows, 0, args.keys);
      copy(chunk.rows, WIDTH, args.values);
      if (KEY_SCALES) copy(chunk.key_scales, args.key_scales);
      if (VALUE_SCALES) copy(chunk.value_scales, args.value_scales);
      advance();
    }
    commit_copies();
  }

  __device__ bool has_ended() const { return start >= end; }

  // Into L2.
  __device__ void prefetch_chunk() {
    if (CACHE_COPY_BYTES && start + lane() % KEYS < end) {
#pragma unroll
      for (int d = 0; d < HEAD_DIM; d += 128 / sizeof(Cached)) {
        prefetch_line(mine(args.keys) + d);
        prefetch_line(mine(args.values) + d);
      }
    }
    advance();
  }

 private:
  __device__ int live_keys() const { return smaller<Count>(end - start, KEYS); }

  __device__ void advance() {
    start += CREW * KEYS;
    look_up();
  }

  __device__ void look_up() {
    const Count position = start + lane() % KEYS;
    if constexpr (PAGE_SIZE == 0) {  // A dense cache.
      page = sequence;
      offset = position;
    } else if (position < end) {
      page = read_index<EARLY>(args.table.at(sequence, position / PAGE_SIZE));
      offset = position % PAGE_SIZE;
    }
  }

  // This lane's key, value or scale.
  template <class T, int RANK> __device__ const T* mine(const View<const T, RANK>& view) const {
    const Count safe_page = smaller<Count>(page, args.pages - 1);
    return view.data + safe_page * view.stride[0] + offset * view.stride[1] + kv_head * view.stride[2];
  }

  __device__ void copy(ChunkRows<Cached>& rows, int first_column, const View<const Cached, 4>& cache) const {
    constexpr int RUN = ChunkRows<Cached>::RUN, RUNS = WIDTH / RUN;
    constexpr int ACROSS = smaller(RUNS & -RUNS, 8);  // Lanes to a key.
    constexpr int UNROLL = CACHE_COPY_BYTES == 16 ? RUNS : 2;
    const i64 row = reinterpret_cast<i64>(mine(cache)), column_stride = CACHE_COPY_BYTES ? 1 : cache.stride[3];
    const u32 my_place = rows.place(lane() / ACROSS, lane() % ACROSS * RUN);
#pragma unroll
    for (int pass = 0; pass < KEYS; pass += 32 / ACROSS) {
      const int key = pass + lane() / ACROSS;
      const Cached* from = reinterpret_cast<const Cached*>(__shfl_sync(WHOLE_WARP, row, key));
#pragma unroll UNROLL
      for (int run = 0; run < RUNS; run += ACROSS) {
        const int d = (run + lane() % ACROSS) * RUN;
        const bool live = key < live_keys() && (HEAD_DIM == WIDTH || d < HEAD_DIM);
        rows.copy_run(rows.join(my_place, rows.place(pass, first_column + run * RUN)), from + d * column_stride, live);
      }
    }
  }

  template <class Scale> __device__ void copy(float (&to)[KEYS], const View<const Scale, 3>& scales) const {
    if (lane() >= KEYS) return;
    if constexpr (sizeof(Scale) == 4)
      copy_async<4>(&to[lane()], mine(scales), lane() < live_keys());
    else
      to[lane()] = lane() < live_keys() ? to_float(*mine(scales)) : 0;
  }

  const Arguments& args;
  u32 kv_head, sequence;
  Count start, end, offset = 0;
  Page page = 0;
};
