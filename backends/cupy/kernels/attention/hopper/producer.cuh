// The producer warpgroup of flash_attention.cu. It claims tasks, and loads their queries and paged keys and values.
#pragma once
#include "attention/hopper/row_gather.cuh"
#include "attention/hopper/storage.cuh"
#include "ptx/pdl.cuh"
#include "ptx/tma.cuh"

// This is the slot of one key. Each lane holds that of one row of the KV tile, in its warp's run of rows.
class Slot {
 public:
  __device__ static int row() { return warp_id() * (KEYS / 4) + lane_id(); }
  __device__ static bool is_in_tile() { return lane_id() < KEYS / 4; }

  __device__ Slot(const Arguments& args, const Task& task, int tile_key) {
    const int key = tile_key + row();
    valid = is_in_tile() && key >= task.first_key && key < task.end_key;
    if constexpr (PAGE_SIZE == 0) {  // The cache is dense, with a page for each sequence.
      stored_page = task.tile.sequence, offset = key;
    } else {
      offset = u32(key) % PAGE_SIZE;
      if (valid) stored_page = args.block_table.at(task.tile.sequence, u32(key) / PAGE_SIZE);
    }
  }

  __device__ u32 page(const Arguments& args) const { return minimum<u32>(stored_page, args.pages - 1); }

  // Returns the address of this slot's key, value or scale. It is null for a key that the task does not see.
  template <class T, int RANK>
  __device__ const T* address_in(const Arguments& args, const View<const T, RANK>& view, int kv_head) const {
    if (!valid) return nullptr;
    return view.data + page(args) * view.stride[0] + offset * view.stride[1] + kv_head * view.stride[2];
  }

  // Returns a function that gives any lane the address of one of the warp's rows.
  __device__ auto rows_of(const Arguments& args, const View<const Cached, 4>& cache, int kv_head) const {
    const i64 address = reinterpret_cast<i64>(address_in(args, cache, kv_head));
    return [=](int row) { return reinterpret_cast<const Cached*>(__shfl_sync(FULL_MASK, address, row)); };
  }

  u32 offset;

 private:
  bool valid;
  u32 stored_page = 0;
};

class Producer {
 public:
  __device__ Producer(SharedStorage& shared, const TensorMap& key_map, const TensorMap& value_map,
                      const Arguments& args)
      : shared(shared), key_map(key_map), value_map(value_map), args(args) {}

  __device__ __forceinline__ void run() {
    auto claim = [&](Pipeline<2>::State state) {
      if (threadIdx.x == 0) claim_task(state);
      __syncwarp();
    };
    for_each_task(shared, claim, [&](const Task& task) { load(task); });
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  // A block's first task is fixed. It takes each later one only when it has begun to load the last of its keys, so that
  // the blocks end together.
  __device__ void claim_task(Pipeline<2>::State state) {
    shared.task_pipeline.producer_acquire(state);
    ScheduleHeader& header = *args.schedule.header;
    const u32 index = first_task ? blockIdx.x : gridDim.x + atomicAdd(&header.claimed, 1);
    const u32 group = args.head_group, works = header.works;
    Task task = {};
    if (index < works * u32(args.results.kv_heads))
      task = {args.schedule.works[index / group % works], int(index / group / works * group + index % group)};
    shared.tasks[state.index] = task;
    shared.task_pipeline.full[state.index].arrive();
    first_task = false;
  }

  template <int COLUMNS> using KvGather = RowGather<Cached, KEYS, COLUMNS, CACHE_ALIGNED>;

  __device__ __forceinline__ void load(const Task& task) {
    // A lone query stage is in use until the last task's keys are done, so then the first KV tile goes ahead of it.
    constexpr bool QUERIES_FIRST = QUERY_STAGES > 1 || QUERY_IN_REGISTERS;
    const int kv_head = task.kv_head, first_key = task.first_tile_key(), end_key = first_key + task.kv_tiles() * KEYS;
    Slot slot(args, task, first_key);
    if (QUERIES_FIRST) load_queries(task);
#pragma unroll 1
    for (int key = first_key; key < end_key; key += KEYS, state.advance()) {
      // The copies hide the latency of the block table.
      const Slot next(args, task, key + KEYS), later(args, task, key + 2 * KEYS);
      const bool whole = key >= task.first_key && key + KEYS <= task.end_key;
      const KvGather<HEAD_DIM> keys(slot.rows_of(args, args.keys, kv_head));
      if constexpr (LATENT) {
        load_keys(keys, slot, kv_head, whole);
      } else {
        const KvGather<VALUE_DIM> values(slot.rows_of(args, args.values, kv_head));
        load_keys(keys, slot, kv_head, whole);
        fill_stage(shared.value_pipeline, KEY_WIDTH / 64, values, args.values, value_map, slot, kv_head, whole);
      }
      prefetch<HEAD_DIM>(later, args.keys, kv_head);
      if (!LATENT) prefetch<VALUE_DIM>(later, args.values, kv_head);
      if (!QUERIES_FIRST && key == first_key) load_queries(task);
      slot = next;
    }
  }

  __device__ __forceinline__ void load_queries(const Task& task) {
    const QueryTile tile = task.tile;
    const int kv_head = task.kv_head;
    auto source_of = [&](int row_in_warp) {
      const int row = warp_id() * (ROWS / 4) + row_in_warp;
      return row < tile.rows ? &args.query.at(tile.sequence, tile.token(row), tile.head(kv_head, row), 0) : nullptr;
    };
    const RowGather<Query, ROWS, HEAD_DIM, QUERY_ALIGNED> rows(source_of);
    shared.query_pipeline.producer_acquire(query_state);
    Mbarrier& full = shared.query_pipeline.full[query_state.index];
    rows.store(shared.queries[query_state.index], 0, full, args.query.stride[3], source_of);
    query_state.advance();
  }

  __device__ __forceinline__ void load_keys(const KvGather<HEAD_DIM>& keys, const Slot& slot, int kv_head, bool whole) {
    fill_stage(shared.key_pipeline, 0, keys, args.keys, key_map, slot, kv_head, whole);
    if (ANY_SLOT_SCALES) load_scales(slot, kv_head);
  }

  // TMA loads a `whole` tile, in boxes of BOX_ROWS keys. A tile with keys that the task does not see is gathered by
  // rows, with zeros for those keys, as their slots may hold NaN.
  template <int COLUMNS>
  __device__ __forceinline__ void fill_stage(Pipeline<STAGES>& pipeline, int first_block, const KvGather<COLUMNS>& rows,
                                             const View<const Cached, 4>& cache, const TensorMap& map,
                                             const Slot& slot, int kv_head, bool whole) {
    pipeline.producer_acquire(state);
    KvTile& tile = shared.kv[state.index];
    Mbarrier& full = pipeline.full[state.index];
    if (BOX_ROWS == 0 || !whole) {
      rows.store(tile, first_block, full, cache.stride[3], slot.rows_of(args, cache, kv_head));
    } else if (Slot::is_in_tile() && Slot::row() % maximum(BOX_ROWS, 1) == 0) {
      full.arrive_expect_tx(BOX_ROWS * COLUMNS * sizeof(Cached));
      const int page = slot.page(args), column = kv_head * int(cache.stride[2]);
#pragma unroll
      for (int block = 0; block < COLUMNS / 64; ++block)
        map.load<1>(tile.blocks[first_block + block][Slot::row()], full, page, slot.offset, column + 64 * block);
    } else {
      full.arrive();
    }
  }

  __device__ void load_scales(const Slot& slot, int kv_head) {
    auto scale_in = [&](const auto& scales) {
      const auto* address = slot.address_in(args, scales, kv_head);
      return address ? to_float(*address) : 0;
    };
    if (SlotScales& scales = shared.scales[state.index]; Slot::is_in_tile()) {
      if (KEY_SCALES == SLOT_SCALES) scales.keys[Slot::row()] = scale_in(args.key_scales);
      if (VALUE_SCALES == SLOT_SCALES) scales.values[Slot::row()] = scale_in(args.value_scales);
    }
    shared.key_pipeline.full[state.index].arrive();
  }

  // Rows that pass through registers have less time to arrive, so they are prefetched into L2.
  template <int COLUMNS> __device__ void prefetch(const Slot& slot, const View<const Cached, 4>& cache, int kv_head) {
    if (const Cached* row = slot.address_in(args, cache, kv_head); PREFETCHES && row) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += 128 / sizeof(Cached)) prefetch_l2(row + column);
    }
  }

  SharedStorage& shared;
  const TensorMap &key_map, &value_map;
  const Arguments& args;
  KvState state;
  Pipeline<QUERY_STAGES>::State query_state;
  bool first_task = true;
};
