// mbarrier (sm_90): a barrier in shared memory that counts arrivals and the bytes of asynchronous writes.
#pragma once
#include "ptx/cluster.cuh"

// A phase completes when all of its arrivals have come, and all of the transaction bytes that they expect.
struct Mbarrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives at the same barrier in block `rank` of the cluster.
  __device__ void arrive_remote(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_shared_rank(rank, this)) : "memory");
  }

  __device__ void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have completed.
  __device__ void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits until the latest phase of this parity has completed. On a new barrier, parity 1 passes at once.
  __device__ void wait(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(address()), "r"(parity) : "memory");
  }

  // Waits for the first phase. It acquires at cluster scope, for bytes that another block's threads wrote.
  __device__ void wait_acquire_cluster() const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
                 "@!p bra again; }" ::"r"(address()) : "memory");
  }
};

// Makes newly initialized barriers visible to TMA and to every thread of the cluster.
__device__ inline void fence_barrier_init_and_sync() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  __syncthreads();
}

// Stores 4 or 16 bytes at `to` in block `rank` of the cluster, and counts them on that block's `barrier`.
template <class T> __device__ void st_async(u32 rank, const T& to, T value, Mbarrier& barrier) {
  const u32* words = reinterpret_cast<const u32*>(&value);
#define ST_ASYNC "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (sizeof(T) == 4)
    asm volatile(ST_ASYNC ".b32 [%0], %2, [%1];" ::"r"(map_shared_rank(rank, &to)),
                 "r"(map_shared_rank(rank, &barrier)), "r"(words[0]) : "memory");
  else
    asm volatile(ST_ASYNC ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(map_shared_rank(rank, &to)),
                 "r"(map_shared_rank(rank, &barrier)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
#undef ST_ASYNC
}
