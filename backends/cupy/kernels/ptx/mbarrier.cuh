// Barriers in shared memory, and clusters: CLUSTER blocks that run at the same time, and reach each other's.
#pragma once
#include "ptx/cp_async.cuh"

__device__ inline u32 place_in_cluster() { return blockIdx.x % CLUSTER; }

// Where a place in this block's shared memory lies in another block of the cluster.
__device__ inline u32 address_in(u32 block, const void* place) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(block));
  return address;
}

// True in one lane of the warp, always the same.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A round ends when all of its arrivals, and all of the bytes that they announced, have come.
struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void expect(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_in(u32 block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this)) : "memory");
  }

  __device__ void arrive_announcing(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `copy_async`s have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Until the latest round of this parity has ended. On a new barrier, parity 1 passes at once.
  __device__ void wait(u32 parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 ::"r"(address()), "r"(parity) : "memory");
  }

  // For the first round, where another block's threads wrote the bytes.
  __device__ void wait_for_cluster() const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
                 "@!p bra again; }" ::"r"(address()) : "memory");
  }
};

// Makes new barriers visible to the copy engine and to every thread of the cluster.
__device__ inline void share_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (CLUSTER > 1)
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  __syncthreads();
}
