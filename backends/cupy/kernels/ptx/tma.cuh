// Copies of whole boxes by the copy engine (TMA). What lies outside the tensor reads as zero, and is not written.
#pragma once
#include "gemm/hopper/pipeline.cuh"

// A stack of matrices and the size of a box, as tensor_map.py describes them. It must be a `__grid_constant__`.
struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch_description() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Into L2.
  __device__ void prefetch(int matrix, int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(column), "r"(row), "r"(matrix));
  }

  // The box lands at the same place in each of BLOCKS blocks, and counts towards the barrier of each.
  template <int BLOCKS> __device__ void load(void* to, Barrier& landed, int matrix, int row, int column) const {
#define LOAD(SUFFIX, BLOCK_MASK)                                                                             \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" SUFFIX          \
               " [%0], [%1, {%2, %3, %4}], [%5]" BLOCK_MASK ";" ::"r"(shared_address(to)), "l"(this),        \
               "r"(column), "r"(row), "r"(matrix), "r"(landed.address()), "h"(u16((1 << BLOCKS) - 1)) : "memory")
    if constexpr (BLOCKS == 1)
      LOAD("", "");
    else
      LOAD(".multicast::cluster", ", %6");
#undef LOAD
  }

  // After `show_to_copy_engine` in every thread that wrote `from`.
  __device__ void store(const void* from, int row, int column) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, 0}], [%0];"
                 ::"r"(shared_address(from)), "l"(this), "r"(column), "r"(row) : "memory");
  }
};

template <class... Map> __device__ void prefetch_descriptions(const Map&... map) { (map.prefetch_description(), ...); }

__device__ inline void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's stores have left shared memory, except the last PENDING commits.
template <int PENDING> __device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// A tile of rows of 128 bytes, reordered as in tile.cuh, which is how both the copy engine and wgmma want it. The
// BLOCKS that need it each fetch a box of ROWS / BLOCKS rows.
template <int ROWS, int BLOCKS> struct alignas(1024) BoxTile {
  static constexpr int BOX_ROWS = ROWS / BLOCKS;
  static_assert(BOX_ROWS % 8 == 0, "the order repeats after 8 rows");
  u8 bytes[ROWS][128];

  __device__ static int my_row() { return BLOCKS == 1 ? 0 : place_in_cluster() * BOX_ROWS; }

  __device__ void load(const TensorMap& map, Barrier& landed, int matrix, int row, int column) {
    map.load<BLOCKS>(bytes[my_row()], landed, matrix, row + my_row(), column);
  }

  // The copy engine is slower over rows past a tensor's end than over real ones. So a last tile of fewer rows comes
  // through a map of its own, with a box of just those, and the tile's other rows are left as they are.
  __device__ void load_tail(const TensorMap& tail, Barrier& landed, int row, int column) {
    tail.load<1>(bytes, landed, 0, row, column);
  }

  __device__ static void prefetch(const TensorMap& map, int row, int column) {
    map.prefetch(0, row + my_row(), column);
  }
};
