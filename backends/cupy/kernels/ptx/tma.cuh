// TMA, the Tensor Memory Accelerator (sm_90): asynchronous copies of whole boxes between global and shared memory.
// Whatever part of a box lies outside the tensor reads as zero, and is not written.
#pragma once
#include "ptx/bulk_copy.cuh"

// A TMA descriptor (CUtensorMap) gives a batch of matrices and the size of a box. tensor_map.py encodes it. It must be
// a `__grid_constant__` parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Prefetches a box into L2.
  __device__ void prefetch(int matrix, int row, int column) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(this), "r"(column), "r"(row), "r"(matrix));
  }

  // With BLOCKS > 1 the load is multicast: the box arrives at the same place in each block, and counts on its barrier.
  // A STREAMING box is read only once.
  template <int BLOCKS, bool STREAMING = false>
  __device__ void load(void* to, Mbarrier& full, int matrix, int row, int column) const {
    static_assert(BLOCKS == 1 || !STREAMING);
#define LOAD(SUFFIX, LAST_OPERAND)                                                                           \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" SUFFIX          \
               " [%0], [%1, {%2, %3, %4}], [%5]" LAST_OPERAND ";" ::"r"(shared_address(to)), "l"(this),      \
               "r"(column), "r"(row), "r"(matrix), "r"(full.address()), "h"(u16((1 << BLOCKS) - 1)),         \
               "l"(L2_EVICT_FIRST) : "memory")
    if constexpr (STREAMING)
      LOAD(".L2::cache_hint", ", %7");
    else if constexpr (BLOCKS == 1)
      LOAD("", "");
    else
      LOAD(".multicast::cluster", ", %6");
#undef LOAD
  }

  // Every thread that wrote `from` must call `fence_proxy_async` first.
  __device__ void store(const void* from, int row, int column) const {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, 0}], [%0];"
                 ::"r"(shared_address(from)), "l"(this), "r"(column), "r"(row) : "memory");
  }
};

template <class... Map> __device__ void prefetch_descriptors(const Map&... map) { (map.prefetch_descriptor(), ...); }

// Orders this thread's ordinary accesses to shared memory with TMA's, which go through the async proxy.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores have read their shared memory, except those of the last PENDING commit groups.
template <int PENDING> __device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
